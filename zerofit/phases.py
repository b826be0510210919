"""The parts of a step, for whoever measures them. They nest: a wait for a collective lies inside a forward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Literal, get_args

Phase = Literal["forward", "backward", "update", "checkpoint", "communication", "offload"]
Watcher = Callable[[Phase], AbstractContextManager[object]]
PHASES: tuple[Phase, ...] = get_args(Phase)

_UNWATCHED = nullcontext()


class Phases:
    def __init__(self) -> None:
        self._watchers: dict[Phase, list[Watcher]] = {phase: [] for phase in PHASES}

    def add(self, watcher: Watcher, phases: Iterable[Phase], removals: ExitStack) -> None:
        for phase in phases:
            self._watchers[phase].append(watcher)
            removals.callback(self._watchers[phase].remove, watcher)

    def is_watched(self, phase: Phase) -> bool:
        return bool(self._watchers[phase])

    def during(self, phase: Phase) -> AbstractContextManager[None]:
        return self._watched(phase) if self._watchers[phase] else _UNWATCHED

    @contextmanager
    def _watched(self, phase: Phase) -> Iterator[None]:
        with ExitStack() as exits:
            for watcher in self._watchers[phase]:
                exits.enter_context(watcher(phase))
            yield
