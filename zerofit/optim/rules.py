"""How a torch.optim optimizer maps onto a kernel's rule.

The kernels read the optimizer's own groups and keep its own state, under its own keys. Schedulers therefore work
unchanged, and a run can move between the kernels and torch's `step`. The coefficients are in csrc/rules.h's order.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.device import allocate
from zerofit.ops.tables import Rule
from zerofit.optim.adam import UncorrectedAdam
from zerofit.optim.lion import Lion

Options = dict[str, Any]
Prepared = tuple[tuple[Tensor, ...], tuple[float, ...]]
Prepare = Callable[[Options, dict[str, Any], Tensor], Prepared]
"""From a group, a parameter's state and its master weights: advance the state's step count, and give the state's
tensors and the rule's coefficients."""


def _advance(state: dict[str, Any]) -> float:
    step = state.get("step")
    if step is None:
        step = state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
    elif not step.is_cpu:  # torch's fused optimizers keep it on the device, where reading it waits
        step = state["step"] = step.cpu()
    count = float(step.item()) + 1
    step.fill_(count)  # a third of the time of `add_`
    return count


def _buffer(state: dict[str, Any], key: str, like: Tensor, fill: float = 0.0) -> Tensor:
    if state.get(key) is None:
        state[key] = allocate(like.numel(), like.dtype, like.device).fill_(fill)
    return state[key]


def _adam(group: Options, state: dict[str, Any], master: Tensor, *, corrects: bool = True) -> Prepared:
    step = _advance(state)
    lr, decay = float(group["lr"]), group["weight_decay"]
    beta1, beta2 = map(float, group["betas"])
    l2, shrink = (0.0, 1 - lr * decay) if group["decoupled_weight_decay"] else (decay, 1.0)
    corrections = lr / (1 - beta1**step), (1 - beta2**step) ** -0.5
    if not corrects:
        corrections = lr, 1.0
    moments = _buffer(state, "exp_avg", master), _buffer(state, "exp_avg_sq", master)
    return moments, (l2, shrink, 1 - beta1, beta2, 1 - beta2, *corrections, group["eps"])


def _uncorrected_adam(group: Options, state: dict[str, Any], master: Tensor) -> Prepared:
    return _adam(group, state, master, corrects=group["bias_correction"])


def _sgd(group: Options, state: dict[str, Any], master: Tensor) -> Prepared:
    lr, decay, momentum = float(group["lr"]), float(group["weight_decay"]), group["momentum"]
    if not momentum:
        return (), (lr, decay, 0, 0, 1, 0)
    intake = 1 if state.get("momentum_buffer") is None else 1 - group["dampening"]
    shares = (1, momentum) if group["nesterov"] else (0, 1)
    return (_buffer(state, "momentum_buffer", master),), (lr, decay, momentum, intake, *shares)


def _lion(group: Options, state: dict[str, Any], master: Tensor) -> Prepared:
    lr, (update_beta, mean_beta) = float(group["lr"]), group["betas"]
    shrink = 1 - lr * group["weight_decay"]
    return (_buffer(state, "exp_avg", master),), (lr, shrink, 1 - update_beta, 1 - mean_beta)


def _adagrad(group: Options, state: dict[str, Any], master: Tensor) -> Prepared:
    lr = float(group["lr"]) / (1 + (_advance(state) - 1) * group["lr_decay"])
    squares = _buffer(state, "sum", master, group["initial_accumulator_value"])
    return (squares,), (lr, group["weight_decay"], group["eps"])


# Exact classes only: a subclass may have changed the update.
_RULES: dict[type[Optimizer], tuple[Rule, Prepare]] = {
    torch.optim.Adam: (Rule.ADAM, _adam),
    torch.optim.AdamW: (Rule.ADAM, _adam),
    UncorrectedAdam: (Rule.ADAM, _uncorrected_adam),
    torch.optim.SGD: (Rule.SGD, _sgd),
    torch.optim.Adagrad: (Rule.ADAGRAD, _adagrad),
    Lion: (Rule.LION, _lion),
}
_BEYOND_THE_KERNELS = ("amsgrad", "maximize", "capturable", "differentiable")


def rule_for(optimizer: Optimizer) -> tuple[Rule, Prepare] | None:
    if any(group.get(option) for group in optimizer.param_groups for option in _BEYOND_THE_KERNELS):
        return None
    return _RULES.get(type(optimizer))
