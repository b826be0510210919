"""Tensors that viewed a weight before it was sharded, such as `weight.detach().t()` or a `state_dict()`.

The weight moves into a flat and they cannot, so each wears a guard that puts a view of the weight in its place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.guard import Guard, ShardedByInit, name_of
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.storage.views import Views, byte_span


class _FollowsWeight:
    __slots__ = ()


class _Source(NamedTuple):
    name: str
    parameter: Tensor
    offset: int | None
    """Of the view in the parameter. None if it is not a view that can be made again."""
    is_whole: bool
    """Whether it has the parameter's own shape and strides."""
    leaves_trace: bool
    """Whether a write to it counts as one to the parameter, as it does after `detach()` and not after `.data`."""
    version: int = 0
    """The parameter's, once it was sharded."""


class EarlyViews:
    """Make it before the model is sharded, and call `follow` afterwards."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self._sources: Any = WeakIdKeyDictionary()
        self._guard, views = Guard(_FollowsWeight, has_true_strides=True), Views()
        self._guard.set_reader(torch.compiler.disable(self._read))
        buffers = {buffer: name for name, buffer in plan.units[0].module.named_buffers()}
        for flat in plan.all_flats():
            for name, parameter in flat.parameters.items():
                # A move to another device leaves views behind in plain PyTorch too.
                if isinstance(parameter, ShardedByInit) or parameter.device != device or not parameter.numel():
                    continue
                for view in views.of(parameter) if torch_internals.shares_storage(parameter) else ():
                    if type(view) is not Tensor:  # a parameter, which another engine may shard
                        continue
                    if view not in buffers or not plan.policy.shard_weights:
                        self._note(view, name, parameter, is_split=parameter in flat.splits)
                    elif parameter.requires_grad:
                        raise ZerofitError(
                            f"The buffer {buffers[view]} is a view of {name}, which stage 3 releases. Make the view in "
                            "forward, or clone the buffer if it is to keep the first values."
                        )

    def _note(self, view: Tensor, name: str, parameter: Tensor, *, is_split: bool) -> None:
        (start, stop), (first, end) = byte_span(view), byte_span(parameter)
        is_whole = (start, view.shape, view.stride()) == (first, parameter.shape, parameter.stride())
        is_inside = first <= start and stop <= end and (is_whole or parameter.is_contiguous())
        is_same_kind = view.dtype == parameter.dtype and not (view.is_conj() or view.is_neg() or is_split)
        offset = (start - first) // view.element_size() if is_inside and is_same_kind else None
        with torch_internals.keeping_versions([parameter]):
            before = torch_internals.version_of(view)
            torch.autograd.graph.increment_version(parameter)
            leaves_trace = torch_internals.version_of(view) != before
        self._sources[view] = _Source(name, parameter, offset, is_whole, leaves_trace)

    def follow(self) -> None:
        with torch_internals.unguarded():
            for view, source in list(self._sources.items()):
                self._sources[view] = source._replace(version=torch_internals.version_of(source.parameter))
                self._guard.put_on([view])

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name_of(function) == "data.__set__" and self._guard.is_on(args[0]):  # it is a view no longer
            self._guard.take_off([args[0]])
        args, kwargs = torch_internals.tree_map(
            lambda leaf: self._current(leaf) if self._guard.is_on(leaf) else leaf, (args, kwargs)
        )
        return function(*args, **kwargs)

    def _current(self, view: Tensor) -> Tensor:
        source: _Source = self._sources[view]
        with torch_internals.unguarded():
            as_it_was = view.as_subclass(Tensor)
            is_unchanged = torch_internals.version_of(source.parameter) == source.version
        try:
            return _view_again(source, as_it_was)
        except ZerofitError as error:
            if is_unchanged and type(error) is ZerofitError:
                return as_it_was
            raise type(error)(
                f"This tensor of shape {tuple(view.shape)} is a view of {source.name} from before zerofit.initialize. "
                f"To keep the first values, clone it before that call. {error}"
            ) from None


def _view_again(source: _Source, like: Tensor) -> Tensor:
    if source.offset is None:
        raise ZerofitError("It cannot follow that weight, so make it from the parameter where it is used.")
    parameter = source.parameter
    if like.requires_grad:
        values = parameter.view_as(parameter)
    else:
        values = parameter.detach() if source.leaves_trace else parameter.data
    start = int(values.storage_offset()) + source.offset  # where the weight is released, this raises
    return values if source.is_whole else values.as_strided(like.shape, like.stride(), start)
