"""The memory of one traced pass at each moment, and what it would be with other blocks recomputed."""

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zerofit.autotuning.activations import Activations, Load, Peak

FIXED, PER_SAMPLE, ATTENTION, MATMULS, OFFLOADED = COLUMNS = range(5)
"""Of an array of bytes, in the order of `Load.weights`."""

# A pass has its peak at another moment under each of these.
_LOADS = (
    *map(Load, (1, 4, 16, 64, 4096)),
    *(load for size in (1, 64) for load in (Load(size, "matmuls"), Load(size, offloads=True))),
)


def no_bytes() -> np.ndarray:
    return np.zeros(len(COLUMNS), dtype=np.int64)


@dataclass
class BlockCall:
    """One call of a block, with the ticks at which its forward starts and ends and its backward starts."""

    block: int
    entered: int
    input_bytes: int
    left: int = 0
    reached: int | None = None
    output_bytes: int = 0
    saved: np.ndarray = field(default_factory=no_bytes)
    """What it holds for its backward if it is not recomputed."""
    kept: np.ndarray = field(default_factory=no_bytes)
    """And what selective recomputation would."""


def _stays_away(calls: list[BlockCall], recomputed: int) -> list[tuple[slice, int]]:
    """When each input is offloaded: from the next recomputed block's forward to its backward."""
    pairs = itertools.pairwise(call for call in calls if call.reached and call.block < recomputed)
    return [(slice(following.entered, following.reached), call.input_bytes) for call, following in pairs]


class Timeline(NamedTuple):
    live: np.ndarray
    """A row for each tick."""
    waiting: np.ndarray
    """Gradients, where they are sharded."""
    calls: list[BlockCall]
    spans: list[tuple[slice, float]]
    """Each with the share of the gradients that comes after it."""
    recomputed: int
    micro_batch: int
    """These two are those of the traced pass."""
    heap: tuple[int, ...] = ()

    def without_offload(self) -> "Timeline":
        """For a pass that was traced with it."""
        live = self.live.copy()
        for span, size in _stays_away(self.calls, self.recomputed):
            live[span, PER_SAMPLE] += size
        return self._replace(live=live)

    def recomputing(self, count: int) -> "Timeline":
        """Call it on the timeline as it was traced. Only the result has all columns."""
        changes = np.zeros_like(self.live)
        for call in (call for call in self.calls if call.reached):
            held = (call.kept if call.block < count else call.saved) - call.saved * (call.block >= self.recomputed)
            changes[call.left] += held
            changes[call.reached] -= held
        live = self.live + changes.cumsum(0)
        for span, size in _stays_away(self.calls, count):
            live[span, OFFLOADED] += size
        return self._replace(live=live, recomputed=count)

    def peaks(self, *, sharded: bool) -> list[Peak]:
        live, peaks = self.live + self.waiting * sharded, []
        scale = np.array([1, *[self.micro_batch] * (len(COLUMNS) - 1)])
        for span, to_come in self.spans:
            moments = (live[span] @ (np.array([load.weights for load in _LOADS]) / scale).T).argmax(0)
            for fixed, per_sample, *others in (live[span][np.unique(moments)] // scale).tolist():
                peaks.append(Peak(fixed, per_sample, to_come, *others))
        return peaks

    def summary(self, counts: Collection[int], peaks: Callable[..., list[Peak]] = peaks) -> Activations:
        """For these numbers of recomputed blocks, the highest of which is that of all."""
        whole: list[list[Peak]] = [[] for _ in range(max(counts) + 1)]
        sharded = list(whole)
        for count in counts:
            timeline = self.recomputing(count)
            whole[count], sharded[count] = peaks(timeline, sharded=False), peaks(timeline, sharded=True)
        return Activations(whole, sharded, self.heap)
