"""Brackets around a backward pass that no engine started, such as that of loss.backward() or torch.autograd.grad."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

from zerofit import torch_internals


class AutogradPass:
    """Such a pass is only noticed from the inside, by a hook. What is entered there is left when the pass ends."""

    def __init__(self) -> None:
        self._exits: ExitStack | None = None
        self.has_failed = False
        """Of the pass whose contexts are being left."""

    def enter(self, context: AbstractContextManager[Any]) -> None:
        if self._exits is None:  # else an outer pass, around a reentrant checkpoint's, may have begun
            self._exits = ExitStack()
            torch_internals.after_autograd(lambda: self._end(failed=False))
        self._exits.enter_context(context)

    def end_if_failed(self) -> None:
        """Autograd does not report the end of a pass that raised, so that one ends when the next thing begins."""
        if self._exits is not None and not torch_internals.inside_autograd():
            self._end(failed=True)

    def _end(self, *, failed: bool) -> None:
        exits, self._exits, self.has_failed = self._exits, None, failed
        if exits is not None:
            exits.close()
