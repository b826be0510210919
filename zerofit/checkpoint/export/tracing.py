"""Finds the recipes of a function that only moves elements about, by running it on the meta device."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zerofit.checkpoint.format.manifest import Concatenation, Recipe, View, Zeros
from zerofit.checkpoint.format.tensor_file import Spec

Tensors = dict[str, Tensor]
_COPIES_IN_ROW_MAJOR_ORDER = {Tensor.reshape, torch.reshape, Tensor.flatten, torch.flatten}


def trace(function: Callable[[Tensors], Tensors], specs: Mapping[str, Spec]) -> dict[str, Recipe]:
    """Raises NotImplementedError if the function computes with the values, or writes to them."""
    tracer = _Tracer()
    stand_ins = {name: tracer.new(name, spec.shape, spec.dtype) for name, spec in specs.items()}
    with tracer:
        results = function(stand_ins)
    return {name: tracer.recipe_of(tensor) for name, tensor in results.items()}


class _Tracer(TorchFunctionMode):
    """It knows the recipe of each storage. A view needs no record, since torch keeps its offset and strides."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[torch.UntypedStorage, tuple[Recipe, Tensor]] = {}

    def new(self, recipe: Recipe, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._made[tensor.untyped_storage()] = recipe, tensor
        return tensor

    def recipe_of(self, tensor: Tensor) -> Recipe:
        recipe, whole = self._made.get(tensor.untyped_storage(), (None, None))
        if recipe is None or whole is None or whole.dtype != tensor.dtype:
            raise NotImplementedError("a tensor is computed, and not just rearranged")
        if tensor.shape == whole.shape and tensor.is_contiguous():
            return recipe
        offset = int(tensor.storage_offset())
        return View(of=recipe, shape=list(tensor.shape), strides=list(tensor.stride()), offset=offset)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        if name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or "out" in kwargs:
            raise NotImplementedError(f"{name} writes to a tensor")
        if func in (Tensor.contiguous, Tensor.clone):  # nothing is written, so a copy only lengthens the recipe
            return args[0]
        if func is Tensor.view:  # which may then need that copy after all
            func = Tensor.reshape
        if func in (torch.cat, torch.stack):
            return self._joined(*args, **kwargs, stacked=func is torch.stack)
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and isinstance(args[1][-1], list):
            *before, chosen = args[1]
            parts = [args[0][(*before, index)] for index in chosen]
            if all(isinstance(index, slice) for index in before):
                return self._joined(parts, len(before), stacked=True)
        result = func(*args, **kwargs)
        if func is Tensor.new_zeros:
            return self.new(Zeros(zeros=list(result.shape)), result.shape, result.dtype)
        if func in _COPIES_IN_ROW_MAJOR_ORDER and result.untyped_storage() is not args[0].untyped_storage():
            return self.new(self.recipe_of(args[0]), args[0].shape, result.dtype).view(result.shape)
        return result

    def _joined(self, tensors: Sequence[Tensor], dim: int = 0, *, stacked: bool) -> Tensor:
        parts = [tensor.unsqueeze(dim) for tensor in tensors] if stacked else tensors
        dim, shape = dim % parts[0].dim(), list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        return self.new(Concatenation(parts=[self.recipe_of(part) for part in parts], dim=dim), shape, parts[0].dtype)


_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
