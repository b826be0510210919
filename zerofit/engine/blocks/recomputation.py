"""Activation recomputation for one block, from the config alone."""

import functools
import itertools
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerofit.config.activations import Kept
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.replay import Replay, WrittenTensors
from zerofit.engine.blocks.selective import contexts_of_passes
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.recomputation import switch_of
from zerofit.zero.hooks import WrappedMethod


class Recomputation:
    """A block that is not `chosen` is recomputed only while its own switch is on, as Trainer sets it. Such a block
    keeps its own way of recomputing, unless something is to be `kept`."""

    def __init__(self, block: nn.Module, kept: Kept, offload: InputOffload | None, *, chosen: bool) -> None:
        self._block, self._written, self._switch = block, WrittenTensors(), switch_of(block, turn_on=chosen)
        self._kept, self._offload, self._is_chosen = kept, offload, chosen
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        self._wrapper = WrappedMethod(block, "forward", lambda forward: functools.partial(self._run, forward))

    def _is_due(self) -> bool:
        if not (switch := self._switch):
            return self._is_chosen
        if switch.is_on() and self._kept != "none" and not (switch.is_ours() or switch.is_torchs()):
            raise ConfigError(
                f"activation_checkpointing.keep cannot act on {type(self._block).__name__}, which has a checkpoint "
                "function of its own. Turn its gradient checkpointing off, or remove the key."
            )
        return switch.is_on() and (switch.is_ours() or self._kept != "none")

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if not self._is_due():
            if self._offload and args and self._switch and self._switch.is_on():
                return self._offload.around(args[0], functools.partial(forward, *args, **kwargs))
            return forward(*args, **kwargs)
        for earlier in (each for each in self._replays if each.has_run_again):
            earlier.forget_attributes()  # an object among them may hold the call before it, and so all calls
        replay, passes, selections = (
            Replay(self._block, self._written),
            itertools.count(),
            contexts_of_passes(self._block, self._kept),
        )
        self._replays.add(replay)
        args = self._switch.without_cache(args) if self._switch else args
        # torch saves only positional tensors in a way that an offload can see.
        moved = [] if args else [name for name, value in kwargs.items() if isinstance(value, Tensor)][:1]
        args = args or tuple(kwargs.pop(name) for name in moved)

        def once(keywords: dict[str, Any], *positional: Any) -> Any:
            with (
                replay.second_pass() if next(passes) else replay.first_pass(),
                self._switch.as_ours() if self._switch else nullcontext(),
                next(selections),
            ):
                return forward(*positional[len(moved) :], **dict(zip(moved, positional, strict=False)), **keywords)

        # torch keeps the random state of the devices that it finds among the arguments, so the keywords are one.
        call = functools.partial(checkpoint, once, kwargs, *args, use_reentrant=False)
        return self._offload.around(args[0], call) if self._offload and args else call()

    def remove(self) -> None:
        self._wrapper.remove()
        if self._switch:
            self._switch.remove()
