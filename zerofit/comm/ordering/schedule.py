"""Orders of operations that all ranks can replay without talking.

A **trace** lists the requests that a rank made in one call. A **schedule** is made from it, and says which operations
to issue at each of those requests: the same ones, with the gathers moved ahead as prefetches.

An **entry** of a trace is an operation's number. It is the complement, `~number`, for a gather that the rank did not
need because it still had the weights. Such an entry only marks the moment to prefetch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

Trace = list[int]

_MOST_TRACES = 64


class Slot(NamedTuple):
    entry: int
    issues: Sequence[int]


def number_of(entry: int) -> int:
    return entry if entry >= 0 else ~entry


def make_schedule(trace: Trace, prefetch_depth: Callable[[int], int | None]) -> list[Slot]:
    """`prefetch_depth(number)` is None for a reduction, which stays where it was requested."""
    gathers = [entry for entry in trace if entry >= 0 and prefetch_depth(entry) is not None]
    schedule, requested, issued = [], 0, 0
    for entry in trace:
        depth = prefetch_depth(number_of(entry))
        if depth is None:
            schedule.append(Slot(entry, [entry]))
            continue
        if entry >= 0:
            requested += 1
        schedule.append(Slot(entry, gathers[issued : requested + depth]))
        issued = max(issued, requested + depth)
    return schedule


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
