"""Checks that a trial's first losses are those of the first trial. No setting may change what is trained."""

import math
import statistics
from collections.abc import Sequence

from zerofit.autotuning.trial import Trial

# Rounding, and a mean over micro-batches that have unequal numbers of tokens.
_TOLERANCE = 0.02
_FEWEST_STEPS = 4


def reference_of(trials: Sequence[Trial]) -> Trial | None:
    """The base, or if that ran out of memory too early, the first that did not."""
    have_losses = (trial for trial in trials if trial.findings.losses)
    return next((t for t in have_losses if t.findings.timing or len(t.findings.losses) >= _FEWEST_STEPS), None)


class Comparison:
    """Of two trials that have the same global batch."""

    def __init__(self, trial: Trial, reference: Trial) -> None:
        own, theirs = trial.findings, reference.findings
        pairs = [(first, second) for first, second in zip(own.losses, theirs.losses, strict=False) if second]
        self.diverges = any(first is None for first, _ in pairs)
        scale = statistics.mean([abs(second) for _, second in pairs] or [1])
        self._gaps = [(first - second) / scale for first, second in pairs if first is not None]
        self.has_same_weights = math.isclose(own.weights_checksum, theirs.weights_checksum, rel_tol=1e-4)

    @property
    def gap(self) -> float:
        """Between the mean losses, as a share of the reference's."""
        return abs(statistics.mean(self._gaps))

    @property
    def agrees(self) -> bool:
        """Dropout, and data that is drawn in another order, scatter the differences without moving their mean."""
        noise = 3 * statistics.stdev(self._gaps) / len(self._gaps) ** 0.5 if len(self._gaps) > 1 else 0
        return bool(self._gaps) and not self.diverges and self.gap <= _TOLERANCE + noise

    @property
    def problem(self) -> str | None:
        """A gap says nothing if the first weights differ, or the steps are too few to show the scatter."""
        if self.diverges:
            return "Its loss is not finite, where the first trial's was."
        if self.agrees or not self.has_same_weights or len(self._gaps) < _FEWEST_STEPS:
            return None
        return f"Its first losses are {self.gap:.1%} from the first trial's, from the same weights."
