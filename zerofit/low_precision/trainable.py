"""Trainable wrappers that follow FSDP2's protocol. The tensor inside becomes the parameter, and is sharded and updated
like any other. Its module computes with a new wrapper around it, which is what one process does."""

from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.low_precision import float8, wrappers


def values_in(weight: Tensor) -> Tensor | None:
    """The tensor that such a wrapper has its values in, in full precision. None for any other weight."""
    if not (wrappers.is_wrapper(weight) and wrappers.follows_fsdp2(weight)):
        return None
    values, *others = wrappers.take_apart(weight)[1].values()
    is_whole = not others and torch_internals.is_plain(values) and values.shape == weight.shape
    return values if is_whole and values.is_floating_point() and values.element_size() > 1 else None


def unwrap(weight: Tensor, owners: list[tuple[nn.Module, str]]) -> None:
    """`owners` has each module that has the weight, with its name for it."""
    outline, inner = wrappers.take_apart(weight)
    ((inner_name, values),) = inner.items()
    is_idle = float8.is_marker(weight)
    wrappers.become(weight, values.data)
    for module, name in () if is_idle else owners:
        hooks = _Rewrapping(name, outline, inner_name)
        module.register_forward_pre_hook(hooks.before)
        module.register_forward_hook(hooks.after, always_call=True)


class _Wrap(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, weight: Tensor, outline: wrappers.Outline, inner_name: str) -> Tensor:
        return outline.around({inner_name: weight.detach()})

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (values,) = torch_internals.plain_parts(gradient).values()
        return values, None, None


class _Rewrapping:
    """It stays on the module after the engine, as the unwrapped parameter does."""

    def __init__(self, name: str, outline: wrappers.Outline, inner_name: str) -> None:
        self._name, self._outline, self._inner_name = name, outline, inner_name

    def before(self, module: nn.Module, _args: Any) -> None:
        # An attribute of the instance is found before a parameter.
        vars(module)[self._name] = _Wrap.apply(getattr(module, self._name), self._outline, self._inner_name)

    def after(self, module: nn.Module, _args: Any, _output: Any) -> None:
        vars(module).pop(self._name, None)
