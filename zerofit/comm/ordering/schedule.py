"""Remembered orders of operations, which all ranks can replay without talking.

An *entry* is one request of a rank: an operation's number, or its complement (`~number`) for a gather that the
rank did not need because it still had the weights. Such an entry only marks the moment to prefetch.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_MOST_SCRIPTS = 64


class Step(NamedTuple):
    entry: int
    issues: Sequence[int]


Lead = Callable[[int], int | None]
"""For a gather, how many further gathers to start along with it; for a reduction, None."""


def write_script(entries: Sequence[int], lead: Lead) -> list[Step]:
    """Move each gather ahead of its request. Reductions stay where they were asked for."""
    gathers = [entry for entry in entries if entry >= 0 and lead(entry) is not None]
    steps, asked, issued = [], 0, 0
    for entry in entries:
        ahead = lead(max(entry, ~entry))
        if ahead is None:
            steps.append(Step(entry, [entry]))
            continue
        asked += entry >= 0
        steps.append(Step(entry, gathers[issued : asked + ahead]))
        issued = max(issued, asked + ahead)
    return steps


class Scripts:
    """The entries of past calls, by key. Every rank learns from the same messages, so all hold the same."""

    def __init__(self) -> None:
        self._entries: dict[str, list[int]] = {}

    def learn(self, lessons: Sequence[tuple[str, list[int]]]) -> None:
        # Where ranks differ the longest wins: skipping a step is cheap, leaving the script is not.
        for key, entries in sorted(lessons, key=lambda lesson: len(lesson[1])):
            self._entries.pop(key, None)
            self._entries[key] = entries
        while len(self._entries) > _MOST_SCRIPTS:
            del self._entries[next(iter(self._entries))]

    def entries(self, key: str | None) -> list[int]:
        return self._entries.get(key or "", [])

    def forget(self) -> None:
        self._entries.clear()
