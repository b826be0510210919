"""Activation recomputation for one block, from the config alone."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.engine.blocks.replay import Replay, WrittenTensors
from zerofit.integrations.hugging_face.recomputation import switch_on
from zerofit.zero.hooks import WrappedMethod


class Recomputation:
    def __init__(self, block: nn.Module) -> None:
        self._block, self._written, self._switch = block, WrittenTensors(), switch_on(block)
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        self._wrapper = WrappedMethod(block, "forward", lambda forward: functools.partial(self._run, forward))

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or (self._switch and not self._switch.is_ours_and_on()):
            return forward(*args, **kwargs)
        for earlier in (each for each in self._replays if each.has_run_again):
            earlier.forget_attributes()  # an object among them may hold the call before it, and so all calls
        replay, passes = Replay(self._block, self._written), itertools.count()
        self._replays.add(replay)

        def once(keywords: dict[str, Any], *positional: Any) -> Any:
            with replay.second_pass() if next(passes) else replay.first_pass():
                return forward(*positional, **keywords)

        # torch keeps the random state of the devices that it finds among the arguments, so the keywords are one.
        return checkpoint(once, kwargs, *args, use_reentrant=False)

    def remove(self) -> None:
        self._wrapper.remove()
        if self._switch:
            self._switch.remove()
