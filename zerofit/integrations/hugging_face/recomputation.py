"""A pretrained model's blocks have a switch of their own for recomputation."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from zerofit.instances import is_instance
from zerofit.integrations.hugging_face.pretrained import is_cache

_FUNCTION = "_gradient_checkpointing_func"


def _just_call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Switch:
    """While it is on, a block does not write the key-value cache, which a second pass would do again. The block also
    hands its call to a checkpoint function; the engine recomputes `forward` itself, so that one only calls."""

    def __init__(self, block: Any, *, turn_on: bool) -> None:
        self._block, self._was_on, self._turns_on = block, block.gradient_checkpointing, turn_on
        self._function = vars(block).get(_FUNCTION)
        self.is_around_hooks = type(block).__call__ is not nn.Module.__call__
        """Older versions of transformers checkpoint the block's whole call, and newer ones its `forward`."""
        if turn_on and not self._was_on:
            block.gradient_checkpointing, vars(block)[_FUNCTION] = True, _just_call

    def is_on(self) -> bool:
        """The script, or Trainer, may have turned it since."""
        return bool(self._block.training and self._block.gradient_checkpointing)

    def is_ours(self) -> bool:
        """They may also have put their own checkpoint function in."""
        return vars(self._block).get(_FUNCTION) is _just_call

    def take_over(self) -> None:
        """From torch's function as `gradient_checkpointing_enable` sets it, with no option that the engine lacks."""
        function = vars(self._block).get(_FUNCTION)
        options = set(getattr(function, "keywords", ()))
        if getattr(function, "func", function) is checkpoint and options <= {"use_reentrant"}:
            self._function, vars(self._block)[_FUNCTION] = function, _just_call

    def without_cache(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """The block drops a cache only among its keywords. GPT-2's gets it by position."""
        needs_it = getattr(self._block, "_can_checkpoint_with_cache", False)
        return args if needs_it else tuple(None if is_cache(each) else each for each in args)

    def remove(self) -> None:
        if self._turns_on:
            self._block.gradient_checkpointing = self._was_on
        if self.is_ours():
            vars(self._block)[_FUNCTION] = self._function


def switch_of(block: nn.Module, *, turn_on: bool) -> Switch | None:
    has_one = is_instance(block, "transformers.modeling_layers", "GradientCheckpointingLayer")
    return Switch(block, turn_on=turn_on) if has_one else None


def all_switches_are_on(blocks: Iterable[Any]) -> bool:
    """A small block, such as one that merges an image's patches, may have none."""
    switches = [block.gradient_checkpointing for block in blocks if hasattr(block, "gradient_checkpointing")]
    return bool(switches) and all(switches)


def stop_recomputing(blocks: Iterable[Any]) -> None:
    for block in blocks:
        if getattr(block, "gradient_checkpointing", False):
            block.gradient_checkpointing = False


def recomputes_itself(model: nn.Module) -> bool:
    return any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
