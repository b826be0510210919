"""Activation recomputation for chosen blocks, from the config alone."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.zero.hooks import WrappedMethod
from zerofit.zero.model import ShardedModel


@contextlib.contextmanager
def _statistics_untouched(block: nn.Module) -> Iterator[None]:
    """A norm must not count a batch again when its forward runs for the second time."""
    norms = [module for module in block.modules() if getattr(module, "track_running_stats", False)]
    originals = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in originals:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in originals:
            setattr(norm, name, buffer)


def _recomputed(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        passes = iter([contextlib.nullcontext()])

        def once(*args: Any) -> Any:
            with next(passes, None) or _statistics_untouched(block):
                return forward(*args, **kwargs)

        return checkpoint(once, *args, use_reentrant=False)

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
    blocks = [unit.module for unit in model.units[1:]]
    chosen = blocks[: math.ceil(fraction * len(blocks) - 1e-9)]
    for block in chosen:
        if any(cls.__name__ == "GradientCheckpointingLayer" for cls in type(block).__mro__):
            model.handles.append(_HuggingFaceSwitch(block))
        else:
            model.handles.append(WrappedMethod(block, "forward", functools.partial(_recomputed, block)))
    return len(chosen)
