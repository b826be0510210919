"""A rank's peak: the runtime's overhead, the engine's planned state, and the traced activations."""

from collections.abc import Sequence

from zerofit.autotuning.activations import Activations, Load
from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.findings import Calibration, Survey
from zerofit.autotuning.trial import Trial
from zerofit.config.activations import count_recomputed

_MIB = 2**20
# Memory beyond the activations, as a multiple of the working set, and its deviation. What a block makes and frees
# leaves holes in malloc's heap, and a GPU's kernels have workspaces.
_SLACK = {"cpu": (1.5, 0.4), "cuda": (0.1, 1.0)}


def slack_bytes(working_set: int, device: str) -> float:
    return _SLACK[device][0] * working_set


def activation_bytes(
    activations: Activations, load: Load, recomputed: int, *, sharded: bool, device: str, freed: int = 0
) -> Prior:
    """With the allocator's slack. The working set is the peak that remains when every block is recomputed."""
    taken = Prior()
    taken.add("activations", activations.peak(load, recomputed, sharded=sharded, freed=freed), 0.08)
    taken.add(
        "slack", slack_bytes(activations.peak(Load(load.micro_batch), -1, sharded=False), device), _SLACK[device][1]
    )
    return taken


class MemoryModel:
    def __init__(self, survey: Survey, calibration: Calibration, trials: Sequence[Trial]) -> None:
        self._survey, self._calibration = survey, calibration
        self._footprints = dict(survey.footprints)
        self._has_further_passes = any(
            t.findings.timing.passes > t.candidate.accumulation for t in trials if t.candidate and t.findings.timing
        )
        measured = {t.candidate: t.timing.steady_peak for t in trials if t.candidate and t.findings.timing}
        self._refit = self._fitted_to(measured)
        # A trial that was stopped shows only that it needs more than it had by then.
        stopped = {t.candidate: int(1.03 * t.peak) for t in trials if t.candidate and not t.findings.timing}
        self._refit = self._fitted_to(measured | {c: peak for c, peak in stopped.items() if peak > self.peak(c).mean})

    def _fitted_to(self, peaks: dict[Candidate, int]) -> Refit:
        return Refit(
            [Observation(self._prior(c), peak, 3 * _MIB + 0.03 * self.activations(c)) for c, peak in peaks.items()]
        )

    def _activations(self, candidate: Candidate) -> Prior:
        footprint = self._footprints[candidate.sharding]
        return activation_bytes(
            self._calibration.activations,
            Load(candidate.micro_batch or 1),
            count_recomputed(candidate.recomputation, self._survey.blocks),
            sharded=footprint.shards_gradients,
            device=self._survey.device,
            freed=footprint.freed_gradients if candidate.accumulation == 1 and not self._has_further_passes else 0,
        )

    def activations(self, candidate: Candidate) -> float:
        return self._activations(candidate).value

    def _prior(self, candidate: Candidate) -> Prior:
        state, activations = self._footprints[candidate.sharding].device, self._activations(candidate)
        peak = Prior(self._calibration.overhead, {"overhead": 10 * _MIB}).combined(activations)
        peak.add("state", state, 0.015)
        peak.add_deviation(str(candidate.sharding), 0.01 * state)
        peak.add_deviation(f"micro-batch {candidate.micro_batch}", 0.04 * activations.value)
        peak.add_deviation("recomputation", 0.1 * activations.value * candidate.recomputation)
        return peak

    def peak(self, candidate: Candidate) -> Estimate:
        mean, deviation = self._refit.estimate(self._prior(candidate))
        return Estimate(max(mean, self._survey.startup_peak), deviation)
