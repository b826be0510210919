"""Orders of operations that all ranks can replay without talking.

A **trace** lists the requests that a rank made in one call. A **schedule** is made from it, and says which operations
to issue at each of those requests: the same ones, with the gathers moved ahead as prefetches.

An **entry** of a trace is an operation's number. It is the complement, `~number`, for a gather that the rank did not
need because it still had the weights. Such an entry only marks the moment to prefetch. `PAUSE` marks a collective
of the user's, at which the ranks talk before they go on with the schedule.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

Trace = list[int]

PAUSE = 0
_MOST_TRACES = 64


class Slot(NamedTuple):
    entry: int
    issues: Sequence[int]


def number_of(entry: int) -> int:
    return entry if entry >= 0 else ~entry


def make_schedule(trace: Trace, prefetch_depth: Callable[[int], int | None]) -> list[Slot]:
    """`prefetch_depth(number)` is None for a reduction, which stays where it was requested."""
    gathers = [entry for entry in trace if entry > 0 and prefetch_depth(entry) is not None]
    schedule, requested, issued = [], 0, 0
    for entry in trace:
        if entry == PAUSE:
            schedule.append(Slot(entry, []))
            continue
        depth = prefetch_depth(number_of(entry))
        if depth is None:
            schedule.append(Slot(entry, [entry]))
            continue
        if entry >= 0:
            requested += 1
        schedule.append(Slot(entry, gathers[issued : requested + depth]))
        issued = max(issued, requested + depth)
    return schedule


class Schedule:
    """What is left of the one that the ranks have agreed on. A rank goes through it up to the next pause."""

    def __init__(self, slots: Sequence[Slot] = ()) -> None:
        self._parts: deque[deque[Slot]] = deque([deque()])
        for slot in slots:
            if slot.entry == PAUSE:
                self._parts.append(deque())
            else:
                self._parts[-1].append(slot)

    def has(self, entry: int) -> bool:
        return any(slot.entry == entry for slot in self._parts[0])

    def take(self, last_entry: int | None = None) -> Iterator[int]:
        """The operations up to this entry's slot, or else up to the pause."""
        while self._parts[0]:
            slot = self._parts[0].popleft()
            yield from slot.issues
            if slot.entry == last_entry:
                return

    def pass_pause(self) -> None:
        if len(self._parts) > 1:
            self._parts.popleft()


class Traces:
    """Those of past calls, by key. All ranks of a group add the same ones, so all hold the same."""

    def __init__(self) -> None:
        self._traces: dict[str, Trace] = {}

    def add(self, traces: Sequence[tuple[str, Trace]]) -> None:
        # Where ranks differ the longest wins: skipping a slot is cheap, leaving the schedule is not.
        for key, trace in sorted(traces, key=lambda keyed: len(keyed[1])):
            self._traces.pop(key, None)
            self._traces[key] = trace
        while len(self._traces) > _MOST_TRACES:
            del self._traces[next(iter(self._traces))]

    def get(self, key: str | None) -> Trace:
        return self._traces.get(key or "", [])

    def clear(self) -> None:
        self._traces.clear()
