"""A rank's peak: the runtime's overhead, the engine's planned state, and the traced activations."""

from collections.abc import Sequence

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Calibration, Survey
from zerofit.autotuning.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.trials import Trial
from zerofit.config.offload import count_recomputed

SLACK = {"cpu": 1.3, "cuda": 1.02}
"""Memory taken for each byte of activations. malloc's heap has holes, and kernels have workspaces."""
_MIB = 2**20


def peak_of(overhead: int, state: int, activations: int, device: str) -> Prior:
    peak = Prior(overhead, {"overhead": 10 * _MIB})
    peak.add("state", state, 0.015)
    peak.add("activations", activations * SLACK[device], 0.15 if device == "cpu" else 0.05)
    return peak


class MemoryModel:
    def __init__(self, survey: Survey, calibration: Calibration, trials: Sequence[Trial]) -> None:
        self._survey, self._calibration = survey, calibration
        self._footprints = dict(survey.footprints)
        measured = {t.candidate: t.timing.steady_peak for t in trials if t.candidate and t.findings.timing}
        self._refit = self._fitted_to(measured)
        # A trial that was stopped shows only that it needs more than it had by then.
        stopped = {t.candidate: int(1.03 * t.peak) for t in trials if t.candidate and not t.findings.timing}
        self._refit = self._fitted_to(measured | {c: peak for c, peak in stopped.items() if peak > self.peak(c).mean})

    def _fitted_to(self, peaks: dict[Candidate, int]) -> Refit:
        return Refit(
            [Observation(self._prior(c), peak, 3 * _MIB + 0.03 * self.activations(c)) for c, peak in peaks.items()]
        )

    def activations(self, candidate: Candidate) -> int:
        recomputed = count_recomputed(candidate.recomputation, self._survey.blocks)
        sharded = self._footprints[candidate.sharding].shards_gradients
        return self._calibration.activations.peak(candidate.micro_batch or 1, recomputed, sharded=sharded)

    def _prior(self, candidate: Candidate) -> Prior:
        state, activations = self._footprints[candidate.sharding].device, self.activations(candidate)
        peak = peak_of(self._calibration.overhead, state, activations, self._survey.device)
        peak.doubt(str(candidate.sharding), 0.01 * state)
        peak.doubt(f"micro-batch {candidate.micro_batch}", 0.05 * activations)
        peak.doubt("recomputation", 0.15 * activations * candidate.recomputation)
        return peak

    def peak(self, candidate: Candidate) -> Estimate:
        mean, deviation = self._refit.estimate(self._prior(candidate))
        return Estimate(max(mean, self._survey.startup_peak), deviation)
