"""Keeps a rank's part of a split weight from being taken for the whole, outside the layer that knows of the split."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.guard import Guard, Part, name_of
from zerofit.zero.plan.split import Split

# Beside torch's pointwise operators, these give a part of what they would give for the whole, or say nothing of it.
_PART_FOR_PART = set(
    """data detach clone contiguous copy zero fill to cpu cuda float half bfloat16 double type_as truediv isfinite
    data_ptr untyped_storage storage_offset repr format deepcopy reduce_ex share_memory""".split()
)


@functools.cache
def _works_on_a_part(function_name: str) -> bool:
    name = function_name.partition(".")[0].removeprefix("_foreach").strip("_")
    is_operator = function_name.startswith("__")
    for candidate in (name, name[1:]) if is_operator else (name,):  # as in __imul__ and __rmul__
        operator = getattr(torch.ops.aten, candidate, None) if candidate not in ("max", "min") else None
        overloads = [getattr(operator, each) for each in operator.overloads()] if operator else []
        if candidate in _PART_FOR_PART or any(torch.Tag.pointwise in each.tags for each in overloads):
            return True
    return False


class PartGuard:
    """What works element by element is right on a part, and its result is a part again. Any other use raises."""

    def __init__(self, model: nn.Module, splits: Mapping[Tensor, Split], advice: str) -> None:
        """`advice` ends the error."""
        names: dict[Tensor, str] = {
            parameter: name for name, parameter in model.named_parameters() if parameter in splits
        }
        self._group, self._advice = next((split.group_name for split in splits.values()), ""), advice
        self._guard, self._thread = Guard(Part), threading.local()
        self._names: Any = WeakIdKeyDictionary(names)
        self._guard.set_reader(self._read)
        self._guard.put_on(each for each in names if not isinstance(each, Part))  # an earlier engine's guard stays

    def in_own_layer(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._thread.is_in_layer = True
        try:
            return forward(*args, **kwargs)
        finally:
            self._thread.is_in_layer = False

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch_internals.unguarded():
            if getattr(self._thread, "is_in_layer", False):
                return function(*args, **kwargs)
            leaves = torch_internals.tree_leaves((args, kwargs))
            name = next((self._names.get(leaf) for leaf in leaves if isinstance(leaf, Part)), None)
            if not _works_on_a_part(called := name_of(function)):
                raise ZerofitError(
                    f"{name or 'This weight'} is split over {self._group}, and {called.partition('.')[0]} would get "
                    f"only this rank's part. Call its layer, use engine.full_tensor() between steps, or {self._advice}."
                )
            result = function(*args, **kwargs)
            for part in torch_internals.tree_leaves(result):
                if type(part) is Tensor and part.dtype is not torch.bool:
                    self._names[part] = name
                    self._guard.put_on([part])
        return result
