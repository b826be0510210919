"""The uses of a parameter that its guard does not see: those that make a tensor from it."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from zerofit import torch_internals
from zerofit.zero.guard import name_of

_NAMES = {"tensor", "as_tensor", "asarray", "new_tensor", "new", "data.__set__"}


class ConstructorWatch(TorchFunctionMode):
    """On the thread that starts it, calls `before_use` when one of these gets a tensor with the guard's `mark`."""

    def __init__(self, mark: type, before_use: Callable[[], None]) -> None:
        super().__init__()
        self._mark, self._before_use, self._is_on = mark, before_use, False

    def start(self) -> None:
        if not self._is_on:
            torch_internals.slip_in_function_mode(self)
            self._is_on = True

    def stop(self) -> None:
        """It has no effect on another thread, or inside a torch function."""
        self._is_on = self._is_on and not torch_internals.take_out_function_mode(self)

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(function) in _NAMES:
            given = (*args, *kwargs.values())
            firsts = [each[0] for each in given if isinstance(each, list | tuple) and each]  # of a list of scalars
            if any(isinstance(each, self._mark) for each in (*given, *firsts)):
                self._before_use()
        return function(*args, **kwargs)


def is_making_a_parameter() -> bool:
    """`nn.Parameter(p)` insists that `p.detach()` has the class of `p`, unless that was its own to begin with."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not nn.Parameter.__new__.__code__:
        frame = frame.f_back
    return frame is not None
