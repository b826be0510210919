"""A pretrained model's blocks have a switch of their own for recomputation."""

from collections.abc import Callable
from typing import Any

from torch import nn

from zerofit.integrations.instances import is_instance


def _just_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Switch:
    """While it is on, a block does not write the key-value cache, which a second pass would do again. The block also
    hands its call to a checkpoint function; the engine recomputes `forward` itself, so that one only calls."""

    def __init__(self, block: Any) -> None:
        self._block, self._was_on = block, block.gradient_checkpointing
        self._function = vars(block).get("_gradient_checkpointing_func")
        if not self._was_on:
            block.gradient_checkpointing, block._gradient_checkpointing_func = True, _just_call

    def is_ours_and_on(self) -> bool:
        """The script, or Trainer, may have turned it off since, or put its own checkpoint function in."""
        block = self._block
        return bool(block.training and block.gradient_checkpointing and self._has_our_function())

    def _has_our_function(self) -> bool:
        return vars(self._block).get("_gradient_checkpointing_func") is _just_call

    def remove(self) -> None:
        self._block.gradient_checkpointing = self._was_on
        if self._has_our_function():
            self._block._gradient_checkpointing_func = self._function


def switch_on(block: nn.Module) -> Switch | None:
    has_one = is_instance(block, "transformers.modeling_layers", "GradientCheckpointingLayer")
    return Switch(block) if has_one else None
