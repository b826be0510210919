"""The attributes by which scripts tell a stage 3 parameter, and look at it."""

import functools
import itertools
from collections.abc import Callable
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerofit import torch_internals
from zerofit.compat.comm import held_world
from zerofit.errors import ZerofitError
from zerofit.low_precision import packed
from zerofit.parallel.expert.plan import full_shape
from zerofit.zero.registry import Registry
from zerofit.zero.state.full_tensor import FullTensor
from zerofit.zero.state.sharded_state import ShardedState

_ids = itertools.count()


class ZeroParamStatus(Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def is_zero_param(parameter: Any) -> bool:
    return isinstance(parameter, Tensor) and hasattr(parameter, "ds_id")


def state_with(parameter: Tensor) -> ShardedState | None:
    """That of the engine which the parameter is in."""
    model = Registry.of(held_world()).model_with(parameter) if dist.is_initialized() else None
    return model.state if model else None


def all_experts(stack: Tensor, device: torch.device | str) -> Tensor:
    """Call it on every rank. A copy, with those of the other ranks."""
    if not (state := state_with(stack)):
        raise ZerofitError("The engine that split these experts has been destroyed. Save the model before that.")
    full = FullTensor(state, stack, "weight", "joining the experts").read()
    assert full is not None
    return full.to(device, stack.dtype)


def mark_as_sharded(parameter: Tensor, *, is_persistent: bool = False) -> None:
    _add_computed_attributes()
    vars(parameter).setdefault("ds_id", next(_ids))
    vars(parameter).update(
        ds_numel=full_shape(parameter).numel(),
        ds_shape=full_shape(parameter),
        ds_status=ZeroParamStatus.AVAILABLE if is_persistent else ZeroParamStatus.NOT_AVAILABLE,
        ds_persist=is_persistent,
        ds_active_sub_modules=set(),  # the modules that are using it, and no script runs while one does
        partition_numel=functools.partial(int, partition_size(parameter)),  # so that it can be pickled
    )


def unmark(parameter: Tensor) -> None:
    for name in [name for name in vars(parameter) if name.startswith("ds_") or name == "partition_numel"]:
        del vars(parameter)[name]


def partition_size(parameter: Tensor) -> int:
    """DeepSpeed cuts each parameter evenly, and pads the last part."""
    return -(-full_shape(parameter).numel() // dist.get_world_size())


def _add_property(cls: type, name: str, compute: Callable[[Tensor], Any]) -> None:
    """Only some instances have it, and a value that was assigned comes first."""

    def get(tensor: Tensor) -> Any:
        value = vars(tensor)[name] if name in vars(tensor) else compute(tensor)
        if value is None:
            raise AttributeError(f"This tensor is no stage 3 parameter, so it has no {name}.")
        return value

    setattr(cls, name, property(get, lambda tensor, value: vars(tensor).update({name: value})))


@functools.cache
def _add_computed_attributes() -> None:
    """They are on torch's classes, since a saved tensor loses its own attributes, and a shard may move."""
    _add_property(Tensor, "ds_status", _status_of_saved_tensor)
    _add_property(Tensor, "ds_tensor", _shard_of)


def _status_of_saved_tensor(tensor: Tensor) -> ZeroParamStatus | None:
    """What a custom Function gets back for a weight that it saved is a plain tensor, with the full values."""
    return ZeroParamStatus.AVAILABLE if type(tensor) is Tensor and torch_internals.inside_autograd() else None


def _shard_of(parameter: Tensor) -> Tensor | None:
    """This rank's fragment. A block is cut evenly and not each parameter, so it may be empty."""
    if not is_zero_param(parameter):
        return None
    parameter = packed.parts_or_itself(parameter)[0]
    state = state_with(parameter)
    if not state or parameter not in state.table.refs:
        return Registry.of(held_world()).init_shards.held_of(parameter).detach().view(-1)
    _, flat, position = state.table.refs[parameter]
    fragment, store = flat.layout.fragment(position, flat.local), flat.weights.store
    span = fragment.in_span if fragment else slice(0, 0)
    return store.load("host")[span] if store.memory is None else store.memory[span]
