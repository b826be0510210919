"""Checks that a script feeds the model what a trial's config says. If it does not, the global batch has changed."""

import math
from collections.abc import Sequence

from zerofit.autotuning.findings import InputSize
from zerofit.autotuning.trial import Trial

_FIX = (
    "Take batches from engine.dataloader(), or their size from engine.train_micro_batch_size_per_gpu(); or name the "
    'script\'s flag, as in "autotuning": {"arg_mappings": {"train_micro_batch_size_per_gpu": "--batch-size"}}; or '
    "pass --fix micro_batch."
)


def _ignores_the_size(size: int, fed: InputSize, earlier: Sequence[Trial]) -> bool:
    sizes = [(trial.candidate.micro_batch or 1, trial.findings.fed) for trial in earlier if trial.candidate]
    other = next(((before, theirs) for before, theirs in sizes if theirs and before != size), None)
    if not other:
        return fed.rows == sizes[0][0] != size
    # Samples may be packed into one row, or lie along the second dimension. Then it is the elements that grow.
    growth = math.log(max(fed.elements, 1) / max(other[1].elements, 1))
    return fed.rows == other[1].rows and abs(growth) < abs(growth - math.log(size / other[0]))


def batch_problem(trial: Trial, earlier: Sequence[Trial]) -> str | None:
    base = earlier[0] if earlier else trial
    if not trial.candidate or not base.candidate:
        return None
    size, fed = trial.candidate.micro_batch, trial.findings.fed
    if size and fed and earlier and _ignores_the_size(size, fed, earlier):
        return f"The script ignores the micro-batch size: asked for {size}, it gave the model {fed.rows} rows. {_FIX}"
    if size != base.candidate.micro_batch and trial.findings.timing and not fed:
        return "No module was called with a tensor, so the batch size cannot be checked. Pass --fix micro_batch."
    asked, timing = trial.candidate.accumulation, trial.findings.timing
    # A script may call backward more than once for each micro-batch, and so may a pipeline's schedule.
    is_comparable = base.findings.timing and trial.candidate.mesh.pipeline_stages == base.candidate.mesh.pipeline_stages
    expected = asked * base.timing.passes / base.candidate.accumulation if is_comparable else None
    if timing and (timing.passes % asked or expected not in (None, timing.passes)):
        return (
            f"The script ignores the accumulation: asked for {asked} micro-batches in a step, it made {timing.passes} "
            "backward passes. Call engine.step() after every micro-batch, or give engine.train_batch() a rank's whole "
            "share of the global batch; or map gradient_accumulation_steps in autotuning.arg_mappings."
        )
    return None
