"""A pretrained model's blocks have a switch of their own for recomputation."""

import functools
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.zero.hooks import Handle


class _Switch:
    def __init__(self, block: Any) -> None:
        self._block, self._was_on = block, block.gradient_checkpointing
        if not self._was_on:
            block.gradient_checkpointing = True
            block._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def remove(self) -> None:
        self._block.gradient_checkpointing = self._was_on


def own_switch(block: nn.Module) -> Handle | None:
    """Turns it on. Unlike a plain checkpoint, it keeps the second pass from writing the key-value cache."""
    has_one = any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(block).__mro__)
    return _Switch(block) if has_one else None
