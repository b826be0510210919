"""The seconds that a pass computes for, at any micro-batch size, from the profile's replays."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np

from zerofit.autotuning.findings import Pass
from zerofit.config.activations import Kept

# Where nothing could be replayed: a second forward is a third of a pass, and a pass costs a sample more than it has.
RECOMPUTING, FIXED_SAMPLES = 1.3, 1.0
# Where only one size could be: what Python takes to issue a pass.
_FIXED_SECONDS = 0.03
# The share of the second forward that remains when this is kept.
_STILL_RECOMPUTED = {"none": 1.0, "attention": 0.85, "matmuls": 0.45}
Curve = dict[int, float]


def _smoothed(curve: Curve) -> Curve:
    """Halfway to a straight line, since each size was timed only a few times."""
    if len(curve) < 3:
        return curve
    sizes, seconds = np.array(list(curve)), np.array(list(curve.values()))
    line = np.polyval(np.polyfit(sizes, seconds, 1, w=1 / seconds), sizes)
    return dict(zip(curve, (seconds + line.clip(seconds / 2)) / 2, strict=True))


class PassTimes:
    def __init__(self, passes: Sequence[Pass], computing: Callable[[Pass], float]) -> None:
        """`computing` takes a pass's traffic out of its time."""
        timed = {(each.micro_batch, each.recomputes, each.keep): computing(each) for each in passes}
        plain, recomputed = (
            _smoothed({size: seconds for (size, on, keep), seconds in timed.items() if (on, keep) == (which, "none")})
            for which in (False, True)
        )
        # What recomputing adds is a small difference of noisy times, so it is pooled over the sizes.
        ratios = [recomputed[size] / plain[size] for size in plain if size in recomputed]
        self._ratio = max(statistics.median([RECOMPUTING, *ratios]), 1.05)
        self._curve = {}
        for size in sorted({*plain, *recomputed}):
            times = [curve[size] / self._ratio**on for on, curve in enumerate((plain, recomputed)) if size in curve]
            self._curve[size] = float(statistics.mean(times))
        self._remaining = dict(_STILL_RECOMPUTED)
        for (size, _, keep), seconds in timed.items():
            if keep != "none" and size in self._curve:
                measured = (seconds / self._curve[size] - 1) / (self._ratio - 1)
                self._remaining[keep] = (self._remaining[keep] + 3 * min(max(measured, 0.0), 1.5)) / 4

    def covers(self, size: float) -> bool:
        return min(self._curve) <= size <= max(self._curve)

    def plain(self, size: float) -> float:
        sizes, seconds = map(list, zip(*self._curve.items(), strict=True))
        if self.covers(size):
            return float(np.interp(size, sizes, seconds))
        end, inner = (0, 1) if size < sizes[0] else (-1, -2)
        per_sample = seconds[end] / sizes[end]
        slope = max(seconds[end] - _FIXED_SECONDS, 0.7 * seconds[end]) / sizes[end]
        if len(sizes) > 1:
            slope = (seconds[end] - seconds[inner]) / (sizes[end] - sizes[inner])
        return float(seconds[end] + min(max(slope, per_sample / (2 if end else 8)), per_sample) * (size - sizes[end]))

    def again(self, keep: Kept) -> float:
        """What recomputing all blocks adds, as a share of a plain pass."""
        return (self._ratio - 1) * self._remaining[keep]
