"""The parts of a step, for the code in this package that measures them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Literal

Phase = Literal["backward", "update"]


class Phases:
    def __init__(self) -> None:
        self.watchers: list[Callable[[Phase], AbstractContextManager[object]]] = []

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        with ExitStack() as exits:
            for watcher in self.watchers:
                exits.enter_context(watcher(phase))
            yield
