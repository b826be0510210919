"""Tensor subclasses that wrap plain tensors, taken apart and put together by torch's `__tensor_flatten__`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals

WITHOUT_GUARD = "_without_guard"
"""The attribute of a guard's class that has the tensor's own."""


class Outline(NamedTuple):
    """All of a wrapper but its inner tensors."""

    cls: Any
    context: Any
    shape: torch.Size
    strides: tuple[int, ...]

    def around(self, inner: Mapping[str, Any]) -> Tensor:
        wrapper: Tensor = self.cls.__tensor_unflatten__(dict(inner), self.context, self.shape, self.strides)
        return wrapper


def class_of(tensor: Tensor) -> Any:
    """Its own, also while it wears a guard."""
    return vars(type(tensor)).get(WITHOUT_GUARD, type(tensor))


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__") and not torch_internals.is_plain(value)


def follows_fsdp2(tensor: Tensor) -> bool:
    return hasattr(tensor, "fsdp_pre_all_gather") and hasattr(tensor, "fsdp_post_all_gather")


def take_apart(wrapper: Any) -> tuple[Outline, dict[str, Any]]:
    """Not all that is inside need be a tensor."""
    with torch_internals.unguarded():
        names, context = wrapper.__tensor_flatten__()
        return Outline(class_of(wrapper), context, wrapper.shape, wrapper.stride()), {
            name: getattr(wrapper, name) for name in names
        }


def with_parts(tensor: Tensor, parts: Iterator[Tensor]) -> Tensor:
    """A new wrapper of the same kind, around these. They come in the order of `torch_internals.plain_parts`."""
    if not is_wrapper(tensor):
        return next(parts)
    outline, inner = take_apart(tensor)
    tensors = {name: with_parts(each, parts) for name, each in inner.items() if isinstance(each, Tensor)}
    return outline.around(inner | tensors)


def become(parameter: Tensor, other: Tensor) -> None:
    """The parameter takes the other's class and contents. It keeps its identity, so ties and optimizers follow."""
    if not isinstance(other, nn.Parameter):
        other = nn.Parameter(other, parameter.requires_grad)
    torch.utils.swap_tensors(parameter, other)
