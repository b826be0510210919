"""The ways out of a block other than its output. A loss term that took one would be missing in the last stage."""

import functools
import logging
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.hooks import tensors_in

_log = logging.getLogger("zerofit")
_OF_EVERY_MODULE = set(vars(nn.Module()))
_MAY_HAVE_TENSORS = {Tensor, list, tuple, dict, OrderedDict, defaultdict}
_KNOWN_HOOKS = ("zerofit.", "torch.", "transformers.")

Attributes = dict[tuple[str, str], Any]
"""By the path of a module in its block, and their name."""


class SideEffects:
    """Make it just before a block's call."""

    def __init__(self, name: str, block: nn.Module, arguments: list[Any], is_cache: Callable[[Any], bool]) -> None:
        self._name, self._modules = name, list(block.named_modules())
        self._arguments = [each for each in arguments if not is_cache(each)]
        self._in_arguments, self._in_attributes = _versions(self._arguments), _versions(self._attributes().values())

    def _attributes(self) -> Attributes:
        return {
            (path, name): value
            for path, module in self._modules
            for name, value in vars(module).items()
            if name not in _OF_EVERY_MODULE and type(value) in _MAY_HAVE_TENSORS
        }

    def check(self, output: Any) -> None:
        written = set(_new(self._arguments, self._in_arguments)) - set(tensors_in(output))
        if any(each.requires_grad if torch.is_grad_enabled() else each.is_floating_point() for each in written):
            raise ZerofitError(
                f"A tensor passes around a cut of the pipeline: {self._name} writes one into its arguments. Have each "
                "block pass it on in its output, put it in the last stage with pipeline.cuts, or use ZeRO stage 3 "
                "without a pipeline."
            )
        for path, module in self._modules[1:]:
            if (hooks := torch_internals.forward_hooks_of(module)) and any(map(_is_the_users, hooks)):
                _warn_of_hook(type(module).__name__, path)

    def stashed(self) -> Attributes:
        """Those in which the call has left a tensor, as it often does an auxiliary loss."""
        return {key: value for key, value in self._attributes().items() if _new([value], self._in_attributes)}


def _versions(values: Any) -> dict[Tensor, int]:
    tensors = (each for value in values for each in tensors_in(value) if type(each) is Tensor)
    return {each: 0 if each.is_inference() else torch_internals.version_of(each) for each in tensors}


def _new(values: Any, before: dict[Tensor, int]) -> list[Tensor]:
    return [each for each, version in _versions(values).items() if before.get(each) != version]


def _is_the_users(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_KNOWN_HOOKS)


@functools.cache
def _warn_of_hook(kind: str, path: str) -> None:
    _log.warning(
        "zerofit: the forward hook on a block's %s (%s) runs only in that block's pipeline stage. A loss cannot use "
        "what it collects: the last stage would have only its own blocks' part.",
        *(path, kind),
    )
