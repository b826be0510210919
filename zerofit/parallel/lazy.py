"""A tensor with the shape of a whole sequence, whose values are made only if something reads them."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.guard import name_of

_PROPERTIES = "shape dtype device ndim layout requires_grad grad_fn is_cuda is_cpu is_meta is_nested is_quantized"
_METHODS = "size dim numel element_size is_floating_point is_complex get_device __len__ __hash__"
_NO_VALUES = {*(f"{name}.__get__" for name in _PROPERTIES.split()), *_METHODS.split()}


class _Unreachable(torch.autograd.Function):
    """A custom Function takes its inputs without asking their class, and its gradient would otherwise be lost."""

    @staticmethod
    def forward(_context: Any, cls: type, shape: torch.Size, like: Tensor) -> Any:
        return torch_internals.tensor_without_memory(
            cls, torch.empty(shape, dtype=like.dtype, device="meta"), like.device
        )

    @staticmethod
    def backward(_context: Any, _gradient: Tensor) -> NoReturn:
        raise ZerofitError(
            "An autograd.Function got logits or hidden states that tiling or sequence parallelism had not made in "
            "full. Pass it `tensor.clone()`, which makes them."
        )


class Lazy(Tensor):
    """A subclass says how to make the values, and which operations can do without them. Any other gets `made()`.

    So code that knows of it saves the memory, and all other code is still right.
    """

    values_if_made: Tensor | None = None
    grad_mode: bool
    """That of the code that it stands for."""

    @classmethod
    @torch.compiler.disable
    def shaped(cls, shape: tuple[int, ...], like: Tensor) -> Any:
        anchor = torch.empty(0, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)
        lazy = _Unreachable.apply(cls, torch.Size(shape), anchor)
        lazy.grad_mode = torch.is_grad_enabled()
        return lazy

    def make(self, reader: str) -> Tensor:
        raise NotImplementedError

    def defer(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of an operation on this tensor, or None if that needs the values."""

    def is_unmade(self) -> bool:
        """Once the values exist they may have been edited, and only they count."""
        return self.values_if_made is None

    def __repr__(self) -> str:  # type: ignore[override]
        if self.is_unmade():
            return f"tensor(not made yet, size={tuple(self.shape)}, dtype={self.dtype})"
        return repr(self.made())

    def made(self, reader: str = "") -> Tensor:
        if self.values_if_made is None:
            # The first reader may be a metric under no_grad, and the next one a loss.
            with torch.set_grad_enabled(self.grad_mode):
                self.values_if_made = self.make(reader)
        return self.values_if_made

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _NO_VALUES:
            with torch_internals.unguarded():
                return function(*args, **kwargs)
        first = next(leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, Lazy))
        # In another mode, a lazy result would gain or lose a gradient.
        can_wait = first.is_unmade() and torch.is_grad_enabled() == first.grad_mode
        if can_wait and (result := first.defer(function, tuple(args), kwargs)) is not None:
            return result
        args, kwargs = torch_internals.tree_map_only(Lazy, lambda lazy: lazy.made(name), (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def values(lazy: Lazy) -> Tensor:  # not kept, since below autograd they get no graph
            return lazy.make(str(operation)) if lazy.values_if_made is None else lazy.values_if_made

        args, kwargs = torch_internals.tree_map_only(Lazy, values, (args, kwargs or {}))
        return operation(*args, **kwargs)


def is_unmade(value: Any, cls: type[Lazy] = Lazy) -> bool:
    return isinstance(value, cls) and value.is_unmade()


def in_full(tensor: Tensor) -> Tensor:
    return tensor.made() if isinstance(tensor, Lazy) else tensor
