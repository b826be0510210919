"""Checks that a trial's first losses are those of the first trial. No setting may change what is trained."""

import math
import statistics
from collections.abc import Sequence

from zerofit.autotuning.trial import Trial

# Rounding, and a mean over micro-batches that have unequal numbers of tokens.
_TOLERANCE = 0.02


def reference_of(trials: Sequence[Trial]) -> Trial | None:
    """The base, or if that made no step, the first that did."""
    return next((trial for trial in trials if trial.findings.losses), None)


def has_same_weights(trial: Trial, other: Trial) -> bool:
    return math.isclose(trial.findings.weights_checksum, other.findings.weights_checksum, rel_tol=1e-4)


def gap_between(trial: Trial, reference: Trial) -> float:
    """Of the mean loss, as a share of the reference's."""
    pairs = [
        (own, theirs) for own, theirs in zip(trial.findings.losses, reference.findings.losses, strict=False) if theirs
    ]
    if not pairs or any(own is None for own, _ in pairs):
        return math.inf if pairs else 0.0
    return abs(sum((own or 0) - theirs for own, theirs in pairs)) / sum(abs(theirs) for _, theirs in pairs)


def losses_agree(trial: Trial, reference: Trial) -> bool:
    """Dropout, and data that is drawn in another order, scatter the differences without moving their mean."""
    pairs = zip(trial.findings.losses, reference.findings.losses, strict=False)
    finite = [(own, theirs) for own, theirs in pairs if own is not None and theirs]
    noise = 0.0
    if len(finite) > 1:
        scatter = statistics.stdev(own - theirs for own, theirs in finite) / len(finite) ** 0.5
        noise = 3 * scatter / statistics.mean(abs(theirs) for _, theirs in finite)
    return gap_between(trial, reference) <= _TOLERANCE + noise


def loss_problem(trial: Trial, reference: Trial) -> str | None:
    """Both must have the same global batch. From other first weights, only a loss that is not finite says anything."""
    gap = gap_between(trial, reference)
    if gap == math.inf:
        return "Its loss is not finite, where the first trial's was."
    if losses_agree(trial, reference) or not has_same_weights(trial, reference):
        return None
    return f"Its first losses are {gap:.1%} from the first trial's, from the same weights."
