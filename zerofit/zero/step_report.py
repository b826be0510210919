"""What the ranks tell each other at a step's rendezvous."""

from collections.abc import Collection, Container
from typing import NamedTuple

from torch import Tensor

from zerofit.zero.grads.history import Digest
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.storage.flat import Flat
from zerofit.zero.user_hooks import Present


class StepReport(NamedTuple):
    used: list[str]
    """For each flat, a bit for each parameter with a gradient, so that the message stays small."""
    history: Digest
    hooks: Present
    backwards: int
    """0 unless hooks make it matter, since equal reports travel as one."""

    @classmethod
    def of(cls, reducer: Reducer, optimized: Container[Tensor], hooks: Present) -> "StepReport":
        used = [hex(sum(1 << position for position in each.used)) for each in reducer.accumulators.values()]
        backwards = reducer.history.backwards if hooks.after_accumulation else 0
        return cls(used, reducer.history.digest(optimized), hooks, backwards)


class OnAnyRank(NamedTuple):
    with_gradient: set[Tensor]
    hooks: Present
    backwards: int

    @classmethod
    def of(cls, reports: Collection[StepReport], flats: Collection[Flat]) -> "OnAnyRank":
        with_gradient: set[Tensor] = set()
        for report in reports:
            for flat, used in zip(flats, report.used, strict=True):
                mask = int(used, 16)
                with_gradient.update(each for position, each in enumerate(flat.parameters) if mask >> position & 1)
        hooks = Present(*map(any, zip(*(report.hooks for report in reports), strict=True)))
        return cls(with_gradient, hooks, max(report.backwards for report in reports))
