"""Activation recomputation for one block, from the config alone."""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zerofit.config import Config
from zerofit.config.activations import Kept
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.replay import Replay, WrittenTensors
from zerofit.engine.blocks.selective import contexts_of_passes
from zerofit.engine.notices import say_once
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.recomputation import switch_of
from zerofit.zero.hooks import WrappedMethod

_OWN_FUNCTION = (
    "{} cannot act on {}, which has a checkpoint function of its own. Turn its gradient checkpointing off, and "
    "activation_checkpointing.enabled on."
)


class RecomputationOptions(NamedTuple):
    """They also hold for a block that the script has switched to recomputing, as Trainer does."""

    kept: Kept = "none"
    offload: InputOffload | None = None
    splits_sequences: bool = False

    @staticmethod
    def of(config: Config, offload: InputOffload | None) -> "RecomputationOptions":
        return RecomputationOptions(config.activation_checkpointing.keep, offload, config.sequence_parallel_size > 1)

    @property
    def are_usual(self) -> bool:
        return self == RecomputationOptions()


class Recomputation:
    """A block that is not `chosen` is recomputed only while its own switch is on."""

    def __init__(self, block: nn.Module, options: RecomputationOptions, *, chosen: bool) -> None:
        self._block, self._written, self._switch = block, WrittenTensors(), switch_of(block, turn_on=chosen)
        self._options, self._is_chosen = options, chosen
        self._replays: weakref.WeakSet[Replay] = weakref.WeakSet()
        self._wrapper = WrappedMethod(block, "forward", lambda forward: functools.partial(self._run, forward))

    def take_over(self) -> None:
        """Before a forward pass, if the options are not the usual ones."""
        if not (switch := self._switch) or not switch.is_on():
            return
        switch.take_over()
        if switch.is_ours():
            return
        options, name = self._options, type(self._block).__name__
        if options.kept != "none":
            raise ConfigError(_OWN_FUNCTION.format("activation_checkpointing.keep", name))
        if switch.is_around_hooks and options.splits_sequences:
            raise ConfigError(_OWN_FUNCTION.format("sequence_parallel_size", name))
        if switch.is_around_hooks:
            say_once(_OWN_FUNCTION.format("Activation offload", name))

    def _run(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        switch, offload = self._switch, self._options.offload
        if not torch.is_grad_enabled() or not (switch.is_on() if switch else self._is_chosen):
            return forward(*args, **kwargs)
        if switch and not switch.is_ours():
            call = functools.partial(forward, *args, **kwargs)
            return offload.around(args[0], call) if offload and args and not switch.is_around_hooks else call()
        return self._checkpoint(forward, switch.without_cache(args) if switch else args, kwargs)

    def _checkpoint(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for earlier in (each for each in self._replays if each.has_run_again):
            earlier.forget_attributes()  # an object among them may hold the call before it, and so all calls
        replay, passes, (kept, offload, _) = Replay(self._block, self._written), itertools.count(), self._options
        self._replays.add(replay)
        selections = contexts_of_passes(self._block, kept)
        # torch saves only positional tensors in a way that an offload can see.
        moved = (
            [name for name, value in kwargs.items() if isinstance(value, Tensor)][:1] if offload and not args else []
        )
        args = args or tuple(kwargs.pop(name) for name in moved)

        def once(keywords: dict[str, Any], *positional: Any) -> Any:
            with replay.second_pass() if next(passes) else replay.first_pass(), next(selections):
                return forward(*positional[len(moved) :], **dict(zip(moved, positional, strict=False)), **keywords)

        # torch keeps the random state of the devices that it finds among the arguments, so the keywords are one.
        call = functools.partial(checkpoint, once, kwargs, *args, use_reentrant=False)
        return offload.around(args[0], call) if offload and args else call()

    def remove(self) -> None:
        self._wrapper.remove()
        if self._switch:
            self._switch.remove()
