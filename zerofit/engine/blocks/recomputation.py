"""Activation recomputation for one block, from the config alone."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.engine.blocks.buffers import buffers_of, copied, install
from zerofit.integrations.hugging_face.recomputation import own_switch
from zerofit.zero.hooks import Handle, WrappedMethod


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


def recompute(block: nn.Module) -> Handle:
    return own_switch(block) or WrappedMethod(block, "forward", functools.partial(_recomputed, block))
