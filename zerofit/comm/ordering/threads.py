"""Which of a rank's threads may use the engines."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from zerofit import torch_internals
from zerofit.errors import ZerofitError


class _Owner(NamedTuple):
    thread: int
    call: str


class Threads:
    """Several threads may run a model's blocks at once. They make their requests in turn, under `lock`.

    Anything else, such as a step or a save, starts collectives that the sequencer does not order. It runs `alone`.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._in_calls: list[int] = []
        self._owner: _Owner | None = None
        self._last_owner = threading.get_ident()

    @property
    def is_driving(self) -> bool:
        """Whether the calling thread is the one that makes the engines' calls."""
        return threading.get_ident() == self._last_owner

    @property
    def is_in_call(self) -> bool:
        """Whether the calling thread is. On a GPU, autograd runs a backward pass on a thread of its own."""
        return bool(self._in_calls) and (threading.get_ident() in self._in_calls or torch_internals.inside_autograd())

    @contextmanager
    def in_call(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self.lock:
            if not self._in_calls and (other := self._other_owner()):
                _refuse("The model was run", other.call)
            self._in_calls.append(thread)
        try:
            yield
        finally:
            self._in_calls.remove(thread)

    @contextmanager
    def alone(self, call: str) -> Iterator[None]:
        with self.lock:
            if other := self._other_owner():
                _refuse(f"{call} was called", other.call)
            if self._in_calls and not self.is_in_call:
                _refuse(f"{call} was called", "a forward pass")
            outer, self._owner = self._owner, self._owner or _Owner(threading.get_ident(), call)
            self._last_owner = self._owner.thread
        try:
            yield
        finally:
            self._owner = outer

    def _other_owner(self) -> _Owner | None:
        owner = self._owner
        is_other = owner and owner.thread != threading.get_ident() and not torch_internals.inside_autograd()
        return owner if is_other else None


def _refuse(what_happened: str, other_call: str) -> NoReturn:
    raise ZerofitError(
        f"{what_happened} while another thread is in {other_call}, so the ranks would not keep one order. Use the "
        "engine from one thread at a time. To save while training goes on, pass background=True."
    )
