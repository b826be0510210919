"""Tells an optimizer's class, which DeepSpeed does not save, from the names of its options and of its state."""

from collections.abc import Set
from typing import NamedTuple

UNKNOWN = "unknown"
ADAM_OR_ADAMW = "Adam or AdamW"


class _Signature(NamedTuple):
    type: str
    options: str
    """Those that it has, and no class further down the table."""
    state: str
    """All that it may keep, beside `step`."""


_MOMENTS = "exp_avg exp_avg_sq"
_SIGNATURES = [
    _Signature("Lamb", "min_coeff max_coeff", _MOMENTS),
    _Signature("NAdam", "betas momentum_decay", f"{_MOMENTS} mu_product"),
    _Signature("Adam", "betas eps amsgrad", f"{_MOMENTS} max_exp_avg_sq"),  # torch's two, and DeepSpeedCPUAdam
    _Signature("Adam", "betas eps bias_correction", _MOMENTS),  # FusedAdam
    _Signature("RAdam", "betas eps decoupled_weight_decay", _MOMENTS),
    _Signature("Adamax", "betas eps maximize", "exp_avg exp_inf"),
    _Signature(UNKNOWN, "betas eps", _MOMENTS),  # so that no other relative of Adam is taken for Lion
    _Signature("Lion", "betas", _MOMENTS),
    _Signature("SGD", "dampening nesterov", "momentum_buffer"),
    _Signature("Adagrad", "lr_decay", "sum exp_avg_sq"),
    _Signature("Adagrad", "eps amsgrad", "exp_avg_sq"),  # DeepSpeedCPUAdagrad
    _Signature("RMSprop", "alpha centered", "square_avg momentum_buffer grad_avg"),
    _Signature("Adadelta", "rho eps", "square_avg acc_delta"),
    _Signature("ASGD", "lambd t0", "ax eta mu"),
    _Signature("Rprop", "etas step_sizes", "prev step_size"),
    _Signature("Adafactor", "beta2_decay", "row_var col_var variance"),
    _Signature("Adafactor", "relative_step", f"{_MOMENTS} exp_avg_sq_row exp_avg_sq_col RMS"),  # Hugging Face's
    _Signature("Muon", "ns_steps", "momentum_buffer"),
]


def type_of(options: Set[str], state: Set[str]) -> str:
    """Adam stands for its relatives with the same state too."""
    if not options and state - {"step"} == set(_MOMENTS.split()):  # an elastic checkpoint has no options
        return "Adam"
    for signature in _SIGNATURES:
        if options >= set(signature.options.split()) and state <= {"step", *signature.state.split()}:
            return signature.type
    return UNKNOWN
