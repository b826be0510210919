"""Holds back Python's signal handlers while the ranks depend on each other.

Ctrl-C raises wherever the main thread happens to be. In the middle of an exchange or an update, that would leave the
ranks out of step or the weights half updated, just when the script wants to save them.
"""

import inspect
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, TypeVar

Handler = TypeVar("Handler", bound=Callable[..., Any])

# Not SIGALRM, with which watchdogs end what takes too long.
_DEFERRED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def never_deferred(handler: Handler) -> Handler:
    """For a handler that only takes note."""
    vars(handler)["never_deferred"] = True
    return handler


class _Deferral:
    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self.pending: list[int] = []
        self.is_on = False

    def begin(self) -> None:
        self.is_on = True
        for number in _DEFERRED:
            handler = signal.getsignal(number)
            if callable(handler) and handler != self._on_signal and not getattr(handler, "never_deferred", False):
                self._handlers[number] = signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.is_on:  # the script took this for the handler, and has put it back
            self._handlers[number](number, frame)
        elif number not in self.pending:
            self.pending.append(number)
        elif number == signal.SIGINT:  # a second Ctrl-C does not wait
            self.end(frame)

    def end(self, frame: FrameType | None) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)
        pending, self.pending, self.is_on = self.pending, [], False
        for number in pending:
            self._handlers[number](number, frame)


_deferral = _Deferral()


def _end_in_child() -> None:
    _deferral.pending.clear()
    _deferral.end(None)


os.register_at_fork(after_in_child=_end_in_child)


def are_pending() -> bool:
    return bool(_deferral.pending)


@contextmanager
def deferred() -> Iterator[None]:
    """The handlers run at the end of the outermost such block. Python runs them on the main thread alone."""
    if _deferral.is_on or threading.current_thread() is not threading.main_thread():
        yield
        return
    _deferral.begin()
    try:
        yield
    finally:
        _deferral.end(inspect.currentframe())
