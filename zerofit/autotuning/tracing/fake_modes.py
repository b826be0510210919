"""What a model needs, beyond torch's fake tensors, to run as it would on real ones."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zerofit import torch_internals

_DROPOUT_ARGUMENT = 4
_MOST_KNOWN_ELEMENTS = 1 << 24


class AttentionAsOnGpus(TorchFunctionMode):
    """With dropout the CPU keeps the whole matrix of attention, and a GPU does not."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.nn.functional.scaled_dot_product_attention:
            if len(args) > _DROPOUT_ARGUMENT:
                args = (*args[:_DROPOUT_ARGUMENT], 0.0, *args[_DROPOUT_ARGUMENT + 1 :])
            kwargs.pop("dropout_p", None)
        return function(*args, **kwargs)


class GroupedProducts(torch_internals.TorchDispatchMode):
    """On fake tensors torch has them only in bf16, and a mixture's experts need them in any type."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not operation.__name__.startswith("_grouped_mm.") or args[0].dim() != 2:
            return operation(*args, **kwargs or {})
        first, second, offsets = args[:3]
        of_each_group = (len(offsets),) if second.dim() == 2 else ()  # the weights' gradient
        return first.new_empty(*of_each_group, len(first), second.shape[-1])


class KnownIndices(torch_internals.TorchDispatchMode):
    """What follows from tokens, masks and positions alone keeps its values, since a model branches on those."""

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operation is torch.ops.aten.index.Tensor:
            args = args[0], [part for index in args[1] for part in _as_positions(index)]
        inputs = _tensors((args, kwargs))
        if "empty" in operation.__name__ or any(map(torch_internals.is_fake, inputs)):
            return operation(*args, **kwargs)
        with contextlib.suppress(RuntimeError):  # the result's shape depends on the values
            twins = torch_internals.tree_map(_twin, (args, kwargs))
            outputs = _tensors(result := operation(*twins[0], **twins[1]))
            is_new_number = not inputs and any(each.is_floating_point() for each in outputs)
            if is_new_number or any(each.numel() > _MOST_KNOWN_ELEMENTS for each in outputs):
                return result
        with torch_internals.real_tensors():
            return operation(*args, **kwargs)


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in torch_internals.tree_leaves(value) if isinstance(leaf, Tensor)]


def _twin(value: Any) -> Any:
    """Without values, and without the memory that torch keeps for the fake of each real tensor."""
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype) if isinstance(value, Tensor) else value


def _as_positions(index: Tensor | None) -> tuple[Tensor | None, ...]:
    if index is None or index.dtype is not torch.bool or torch_internals.is_fake(index):
        return (index,)
    with torch_internals.real_tensors():
        return index.nonzero(as_tuple=True)
