"""Activation recomputation for chosen blocks, from the config alone."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.config.offload import count_recomputed
from zerofit.engine.buffers import buffers_of, copied, install
from zerofit.zero.hooks import WrappedMethod
from zerofit.zero.model import ShardedModel


def _recomputed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        before, passes = copied(buffers_of(block)), itertools.count()

        def once(keywords: dict[str, Any], *positional: Any) -> Any:
            if not next(passes):
                return forward(*positional, **keywords)
            # A forward may change its buffers. The second must see what the first saw, and leave no trace.
            live = buffers_of(block)
            install(copied(before))
            try:
                return forward(*positional, **keywords)
            finally:
                install(live)

        # torch keeps the random state of the devices that it finds among the arguments, so the keywords are one.
        return checkpoint(once, kwargs, *args, use_reentrant=False)

    return run


class _HuggingFaceSwitch:
    """Their blocks have a switch of their own, which also keeps the second pass from writing the key-value cache."""

    def __init__(self, block: Any) -> None:
        self._block, self._was_on = block, block.gradient_checkpointing
        if not self._was_on:
            block.gradient_checkpointing = True
            block._gradient_checkpointing_func = functools.partial(checkpoint, use_reentrant=False)

    def remove(self) -> None:
        self._block.gradient_checkpointing = self._was_on


def recompute_blocks(model: ShardedModel, fraction: float) -> int:
    """The first blocks, whose activations would be held the longest. Gives how many."""
    while model.recomputing:
        model.recomputing.pop().remove()
    blocks = [unit.module for unit in model.units[1:]]
    chosen = blocks[: count_recomputed(fraction, len(blocks))]
    for block in chosen:
        if any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(block).__mro__):
            model.recomputing.append(_HuggingFaceSwitch(block))
        else:
            model.recomputing.append(WrappedMethod(block, "forward", functools.partial(_recomputed, block)))
    return len(chosen)
