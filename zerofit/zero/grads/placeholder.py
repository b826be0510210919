"""What `parameter.grad` holds between backward and step, while the real gradient is in an accumulator.

With None there, a user's own `clip_grad_norm_` would silently do nothing, and `zero_grad()` would leave no trace.
"""

from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.table import ParamRef

PLAIN_BACKWARD = "got a gradient from a plain loss.backward(). Call engine.backward(loss) instead."


class GradientPlaceholder(Tensor):
    """It has a shape and no memory. It notes that it is zeroed, and refuses every other use."""

    owner: str
    zeroed: bool

    __torch_function__: Any = torch_internals.no_torch_function

    def __new__(cls, parameter: Tensor, owner: str) -> "GradientPlaceholder":
        placeholder: GradientPlaceholder = torch_internals.tensor_without_memory(cls, parameter)
        placeholder.owner, placeholder.zeroed = owner, False
        return placeholder

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<the gradient of {self.owner}, held by the engine>"

    def share_memory_(self) -> "GradientPlaceholder":
        return self  # a module's share_memory() comes here too, and torch's own would crash

    @classmethod
    def __torch_dispatch__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        found = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if function in (torch.ops.aten.zero_.default, torch.ops.aten._foreach_zero_.default):
            for gradient in found:  # zero_grad(set_to_none=False)
                gradient.zeroed = True
            return args[0] if isinstance(args[0], Tensor) else None
        if torch_internals.inside_autograd():
            raise ZerofitError(f"{found[0].owner} {PLAIN_BACKWARD}")
        raise ZerofitError(
            f"The gradient of {found[0].owner} is held by the engine, in shards, so .grad has no values. "
            "To clip, set gradient_clipping in the config. To read or edit it, use engine.full_tensor() and "
            "engine.set_full_tensor(). For a second optimizer, pass a list of both to zerofit.initialize."
        )


class Edits(NamedTuple):
    """What the user did to `.grad`."""

    dropped: list[ParamRef]
    assigned: list[tuple[ParamRef, Tensor]]
    """These are among the dropped."""


class Placeholders:
    """Owns `.grad` of the trainable parameters. During a backward pass it is None, so that autograd hands over each
    gradient by itself."""

    def __init__(self, refs: list[ParamRef]) -> None:
        with torch_internals.unguarded():
            self._entries = [(ref, ref.parameter, GradientPlaceholder(ref.parameter, ref.name)) for ref in refs]
        self._are_shown = False

    def show(self) -> None:
        self._are_shown = True
        with torch_internals.unguarded():
            for _, parameter, placeholder in self._entries:
                placeholder.zeroed = False
                parameter.grad = placeholder

    def take_edits(self) -> Edits:
        """It leaves None in `.grad`."""
        edits = Edits([], [])
        with torch_internals.unguarded():
            for ref, parameter, placeholder in self._entries:
                found, parameter.grad = parameter.grad, None
                if found is placeholder and not placeholder.zeroed:
                    continue
                if self._are_shown or found is not None:
                    edits.dropped.append(ref)
                if found is not None and not isinstance(found, GradientPlaceholder):
                    edits.assigned.append((ref, found.clone()))
        self._are_shown = False
        return edits

    def remove(self, optimized: Container[Tensor] | None = None) -> None:
        """After a step, a parameter that was not `optimized` keeps its own, so a second optimizer gets an error."""
        self._are_shown = False
        with torch_internals.unguarded():
            for _, parameter, placeholder in self._entries:
                stays = optimized is not None and parameter not in optimized and parameter.requires_grad
                parameter.grad = placeholder if stays else None
