"""`safe_get_full_grad` and its kin. Call them on every rank, the `local` ones too."""

from collections.abc import Callable, Iterable

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zerofit.compat.parameters import partition_size, state_with
from zerofit.errors import ZerofitError
from zerofit.parallel.expert.plan import full_shape
from zerofit.zero.state.full_tensor import FullTensor


def _read(parameter: Tensor, kind: str) -> Tensor | None:
    """None for what DeepSpeed has none of: a frozen parameter's state, or any of one that is in no engine."""
    state = state_with(parameter)
    if not state or (kind != "weight" and not state.table.ref_under(parameter).flat.plan.trainable):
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


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    for parameter in param_list:
        if (gradient := safe_get_full_grad(parameter)) is not None:
            safe_set_full_grad(parameter, update_func(gradient, parameter))


# DeepSpeed's partitions are not zerofit's shards, so each is cut from the full tensor.


def _read_partition(parameter: Tensor, kind: str) -> Tensor | None:
    if (full := _read(parameter, kind)) is None or kind == "step":
        return full
    size, ranks = partition_size(parameter), dist.get_world_size()
    return F.pad(full.flatten(), (0, size * ranks - full.numel())).view(ranks, size)[dist.get_rank()].clone()


def _write_partition(parameter: Tensor, kind: str, value: Tensor) -> None:
    size = partition_size(parameter)
    if value.numel() != size:
        raise ZerofitError(f"This parameter's partition has {size} values, but the new {kind} has {value.numel()}.")
    if state := state_with(parameter):
        state.control.barrier("deepspeed.utils.safe_set_local")
        part = value.detach().flatten().to(state.device)
        value = part.new_empty(size * dist.get_world_size())
        state.mesh.everyone.all_gather(value, part, f"joining the partitions of a {kind}")()
        value = value[: (shape := full_shape(parameter)).numel()].view(shape)
    _write(parameter, kind, value)


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _read_partition(param, "weight")


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _read_partition(param, "gradient")


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _read_partition(param, optim_state_key)


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    _write_partition(param, "weight", value)


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    _write_partition(param, "gradient", value)


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    _write_partition(param, optim_state_key, value)
