"""Brackets around a backward pass that no engine started, such as that of loss.backward() or torch.autograd.grad."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from zerofit import torch_internals
from zerofit.comm.ordering import signals


class AutogradPass:
    """Such a pass is only noticed from the inside, by a hook. What is entered there is left when the pass ends."""

    def __init__(self) -> None:
        self._exits: ExitStack | None = None
        self.has_failed = False
        """Of the pass whose contexts are being left."""

    def enter(self, context: AbstractContextManager[Any]) -> None:
        if self._exits is None:  # else an outer pass, around a reentrant checkpoint's, may have begun
            self._exits = ExitStack()
            if not torch.cuda.is_initialized():  # else another thread may end the pass, while the main one is blocked
                self._exits.enter_context(signals.deferred())
            torch_internals.after_autograd(self._after_pass)
        self._exits.enter_context(context)

    def _after_pass(self) -> None:
        if not (nodes := torch_internals.nodes_after_checkpoint()):
            self._end(failed=False)
            return

        def in_outer_pass(_gradients: Any) -> None:
            hook.remove()
            torch_internals.after_autograd(self._after_pass)

        hook = nodes[0].register_prehook(in_outer_pass)
        assert self._exits is not None
        self._exits.callback(hook.remove)

    def end_if_failed(self) -> None:
        """Autograd does not report the end of a pass that raised, so that one ends when the next thing begins."""
        if self._exits is not None and not torch_internals.inside_autograd():
            self._end(failed=True)

    def _end(self, *, failed: bool) -> None:
        exits, self._exits, self.has_failed = self._exits, None, failed
        if exits is not None:
            exits.close()
