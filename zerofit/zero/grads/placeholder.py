"""What `parameter.grad` holds between backward and step, while the real gradient is in an accumulator.

With None there, a user's own `clip_grad_norm_` would silently do nothing, and `zero_grad()` would leave no trace.
"""

import sys
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.table import ParamRef

Reader = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Runs an operator that has placeholders among its arguments (state/grad_attribute.py)."""


@dataclass(eq=False)
class Source:
    """What a placeholder and its views stand for."""

    ref: ParamRef
    read: Reader | None
    """None once that gradient is gone."""
    zeroed: bool = False
    is_shown: bool = False


class GradientPlaceholder(Tensor):
    """It has a shape and no memory. It notes that it is zeroed, and hands every other use to its reader. A view of
    one is another, so that a write through it is noticed too."""

    source: Source

    __torch_function__: Any = torch_internals.no_torch_function

    def __new__(cls, like: Tensor, source: Source, device: torch.device) -> "GradientPlaceholder":
        placeholder: GradientPlaceholder = torch_internals.tensor_without_memory(cls, like, device)
        placeholder.source = source
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.source.ref.name}, held by the engine; its clone() has the values>"

    @property
    def is_whole(self) -> bool:
        """Whether it covers each of the gradient's elements once, in their order."""
        _, flat, position = self.source.ref
        return self.is_contiguous() and self.numel() == flat.layout.sizes[position]

    def is_same_view(self, other: Any) -> bool:
        def geometry(tensor: GradientPlaceholder) -> tuple[Any, ...]:
            return tensor.source, tensor.shape, tensor.stride(), tensor.storage_offset()

        return other is self or (isinstance(other, GradientPlaceholder) and geometry(other) == geometry(self))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """torch's own would only change this object, and no operator would tell of it."""
        if not self.is_same_view(values):  # which is what `grad.data *= 2` assigns
            self.copy_(values.detach())

    def share_memory_(self) -> "GradientPlaceholder":
        return self  # a module's share_memory() comes here too, and torch's own would crash

    # torch refuses these for a subclass, or would copy the placeholder and not its values.

    def tolist(self) -> Any:
        return self.clone().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.clone().numpy(force=force)
        values.flags.writeable = False  # a write would not reach the gradient
        return values

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, _memo: Any) -> Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        zeroes = function in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default)
        if zeroes and all(gradient.is_whole for gradient in found):  # zero_grad(set_to_none=False)
            for gradient in found:
                gradient.source.zeroed = True
            return args[0] if isinstance(args[0], Tensor) else None
        if function.is_view and isinstance(args[0], cls):
            return args[0]._view(function, args[1:], kwargs or {})
        _refuse_unseen_write(function, found[0].source.ref.name)
        if gone := [gradient.source.ref.name for gradient in found if not gradient.source.read]:
            raise ZerofitError(
                f"The gradient of {gone[0]} was held by the engine, and is gone with its step or a zero_grad(). To "
                "keep one, clone() it. For a second optimizer, pass a list of both to zerofit.initialize."
            )
        assert found[0].source.read
        return found[0].source.read(function, tuple(args), kwargs or {})

    def _view(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        _, flat, position = self.source.ref
        outline = self.part_of(torch.empty(flat.layout.sizes[position], dtype=self.dtype, device="meta"))
        views = function(outline, *args, **kwargs)
        if any(view.dtype != self.dtype or view.is_conj() for view in torch_internals.tree_leaves(views)):
            return function(self.clone(), *args, **kwargs)
        with torch.inference_mode(False):  # a view shares this one's version counter
            return torch_internals.tree_map(lambda view: GradientPlaceholder(view, self.source, self.device), views)

    def part_of(self, full: Tensor) -> Tensor:
        """What this is a view of, in the gradient's full values."""
        return full.as_strided(self.shape, self.stride(), full.storage_offset() + self.storage_offset())


def _refuse_unseen_write(function: Any, name: str) -> None:
    if function.namespace == "c10d":
        raise ZerofitError(f"{name}.grad is the mean over the ranks already. Leave out your own collective on it.")
    if torch.Tag.inplace_view in function.tags and function is not torch.ops.aten.detach_.default:
        raise ZerofitError(f"{name}.grad is held by the engine, so {function.__name__} cannot change it. Use copy_().")


class Edits(NamedTuple):
    """What the user did to `.grad`."""

    dropped: list[ParamRef]
    assigned: list[tuple[ParamRef, Tensor]]
    """These are among the dropped."""


class Placeholders:
    """Owns `.grad` of the trainable parameters. During a backward pass it is None, so that autograd hands over each
    gradient by itself."""

    def __init__(self, refs: list[ParamRef]) -> None:
        self._refs, self._parameters = refs, [ref.parameter for ref in refs]
        self.read: Reader | None = None
        self._placeholders = [self._new(ref) for ref in refs]
        self._holders_when_unused = self._holders(0) if refs else None

    def _new(self, ref: ParamRef) -> GradientPlaceholder:
        _, flat, position = ref
        like = torch.empty(flat.shapes[position], dtype=flat.plan.dtype, device="meta")
        return GradientPlaceholder(like, Source(ref, None), flat.weights.store.compute_device)

    def _holders(self, index: int) -> tuple[int, int]:
        return sys.getrefcount(self._placeholders[index]), sys.getrefcount(self._placeholders[index].source)

    def _retire(self, index: int) -> None:
        """Its gradient is gone. One that the script has kept must not come to stand for the next."""
        self._placeholders[index].source.read = None
        if self._holders(index) != self._holders_when_unused:
            self._placeholders[index] = self._new(self._refs[index])

    def show(self) -> None:
        with torch_internals.unguarded():
            for parameter, placeholder in zip(self._parameters, self._placeholders, strict=True):
                source = placeholder.source
                if parameter.requires_grad or source.read:  # not one that has been frozen since an earlier step
                    source.zeroed, source.is_shown, source.read = False, True, self.read
                    parameter.grad = placeholder

    def edited(self) -> list[int]:
        """The indices of the parameters whose `.grad` the user has zeroed or set."""
        with torch_internals.unguarded():
            pairs = enumerate(zip(self._parameters, self._placeholders, strict=True))
            return [index for index, (parameter, placeholder) in pairs if _is_edited(parameter.grad, placeholder)]

    def take_edits(self) -> Edits:
        """It leaves None in `.grad`."""
        edited = self.edited()
        with torch_internals.unguarded():
            zeroed = {at for at in edited if self._placeholders[at].is_same_view(self._parameters[at].grad)}
            # First, since the values of another placeholder must be gathered, which may raise.
            grads = ((at, self._parameters[at].grad) for at in edited if at not in zeroed)
            assigned = [(self._refs[at], grad.clone()) for at, grad in grads if grad is not None]
            for index, parameter in enumerate(self._parameters):
                parameter.grad, self._placeholders[index].source.is_shown = None, False
        for index in (index for index in edited if index not in zeroed):
            self._retire(index)
        return Edits([self._refs[index] for index in edited], assigned)

    def remove(self, optimized: Container[Tensor] | None = None) -> None:
        """After a step, a parameter that was not `optimized` keeps its own, so a second optimizer gets an error."""
        with torch_internals.unguarded():
            for index, parameter in enumerate(self._parameters):
                parameter.grad, self._placeholders[index].source.is_shown = None, False
                self._retire(index)
                self._placeholders[index].source.zeroed = False
                if optimized is not None and parameter not in optimized and parameter.requires_grad:
                    parameter.grad = self._placeholders[index]


def _is_edited(grad: Tensor | None, placeholder: GradientPlaceholder) -> bool:
    if grad is None:
        return placeholder.source.is_shown
    return placeholder.source.zeroed or not placeholder.is_same_view(grad)
