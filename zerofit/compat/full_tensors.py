"""`safe_get_full_grad` and its kin. As in DeepSpeed, call them on every rank."""

from torch import Tensor

from zerofit.compat.zero import state_with
from zerofit.errors import ZerofitError
from zerofit.zero.state.full_tensor import FullTensor


def _read(parameter: Tensor, kind: str) -> Tensor | None:
    """None for what DeepSpeed has none of: a frozen parameter's state, or any of one that is in no engine."""
    state = state_with(parameter)
    if not state or (kind != "weight" and not state.table.refs[parameter].flat.plan.trainable):
        return None
    return FullTensor(state, parameter, kind, "deepspeed.utils.safe_get_full").read()


def _write(parameter: Tensor, kind: str, value: Tensor) -> None:
    if not (state := state_with(parameter)):
        raise ZerofitError(f"This parameter is in no engine, so its {kind} cannot be set. Call initialize first.")
    FullTensor(state, parameter, kind, "deepspeed.utils.safe_set_full").write(value)


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    return _read(param, "weight")


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return _read(param, "gradient") if state_with(param) else param.grad


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _read(param, optim_state_key)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _write(param, "weight", value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _write(param, "gradient", value)


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _write(param, optim_state_key, value)
