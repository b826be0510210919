"""A pretrained model's blocks have a switch of their own for recomputation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.integrations.hugging_face.pretrained import is_cache
from zerofit.integrations.instances import is_instance


def _just_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Switch:
    """While it is on, a block does not write the key-value cache, which a second pass would do again. The block also
    hands its call to a checkpoint function; the engine recomputes `forward` itself, so that one only calls."""

    def __init__(self, block: Any, *, turn_on: bool) -> None:
        self._block, self._was_on, self._turns_on = block, block.gradient_checkpointing, turn_on
        self._function = vars(block).get("_gradient_checkpointing_func")
        if turn_on and not self._was_on:
            block.gradient_checkpointing, block._gradient_checkpointing_func = True, _just_call

    def is_on(self) -> bool:
        """The script, or Trainer, may have turned it since."""
        return bool(self._block.training and self._block.gradient_checkpointing)

    def is_ours(self) -> bool:
        """They may also have put their own checkpoint function in."""
        return vars(self._block).get("_gradient_checkpointing_func") is _just_call

    def is_torchs(self) -> bool:
        """As `gradient_checkpointing_enable` sets it, with no option that the engine's would lack."""
        function = vars(self._block).get("_gradient_checkpointing_func")
        options = getattr(function, "keywords", {})
        return getattr(function, "func", function) is checkpoint and options.keys() <= {"use_reentrant"}

    def without_cache(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The block drops a cache only among its keywords. GPT-2's gets it by position."""
        needs_it = getattr(self._block, "_can_checkpoint_with_cache", False)
        return args if needs_it else tuple(None if is_cache(each) else each for each in args)

    @contextmanager
    def as_ours(self) -> Iterator[None]:
        attributes = vars(self._block)
        theirs, attributes["_gradient_checkpointing_func"] = attributes.get("_gradient_checkpointing_func"), _just_call
        try:
            yield
        finally:
            attributes["_gradient_checkpointing_func"] = theirs

    def remove(self) -> None:
        if self._turns_on:
            self._block.gradient_checkpointing = self._was_on
        if self.is_ours():
            self._block._gradient_checkpointing_func = self._function


def switch_of(block: nn.Module, *, turn_on: bool) -> Switch | None:
    has_one = is_instance(block, "transformers.modeling_layers", "GradientCheckpointingLayer")
    return Switch(block, turn_on=turn_on) if has_one else None


def recomputes_itself(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
