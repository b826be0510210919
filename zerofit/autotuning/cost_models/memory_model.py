"""A rank's peak: the runtime's overhead, the engine's planned state, and the traced activations."""

import functools
from collections.abc import Sequence

from zerofit.autotuning.activations import Activations, Load
from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.cost_models.variants import Variants
from zerofit.autotuning.findings import Survey
from zerofit.autotuning.trial import Trial
from zerofit.config.activations import count_recomputed
from zerofit.zero.plan.memory_plan import BOUNCE_RING_BYTES

_MIB = 2**20
# Memory beyond the activations, as a multiple of the working set, and its deviation. What a block makes and frees
# leaves holes in malloc's heap, and a GPU's kernels have workspaces.
_SLACK = {"cpu": (1.5, 0.4), "cuda": (0.1, 1.0)}
_CREEP_OF_ACTIVATIONS, _CREEP_OF_HOLES = 0.1, 0.45
# What torch.compile itself holds: its own code and caches, or its kernels.
_COMPILER = {"cpu": 45 * _MIB, "cuda": 50 * _MIB}


def slack_bytes(working_set: float, device: str) -> float:
    return _SLACK[device][0] * working_set


def activation_bytes(activations: Activations, load: Load, recomputed: int, *, sharded: bool, device: str) -> float:
    """With the allocator's slack."""
    return activations.peak(load, recomputed, sharded=sharded) + slack_bytes(activations.working_set(load), device)


class MemoryModel:
    def __init__(self, survey: Survey, profile: Trial, trials: Sequence[Trial]) -> None:
        assert profile.candidate and profile.findings.calibration
        self._survey, self._profiled, self._overhead = survey, profile.candidate, profile.findings.calibration.overhead
        self._footprints, self._variants = dict(survey.footprints), Variants(profile)
        self._has_further_passes = profile.timing.passes > profile.candidate.accumulation
        self._live, self._prior = functools.cache(self._live_of), functools.cache(self._work_out)
        measured = {t.candidate: t.timing.steady_peak for t in trials if t.candidate and t.findings.timing}
        self._refit = self._fitted_to(measured)
        # A trial that was stopped shows only that it needs more than it had by then.
        stopped = {
            t.candidate: int(1.03 * t.peak)
            for t in trials
            if t.candidate and t.result == "out of memory" and not t.findings.timing
        }
        self._refit = self._fitted_to(measured | {c: peak for c, peak in stopped.items() if peak > self.peak(c).mean})

    def _fitted_to(self, peaks: dict[Candidate, int]) -> Refit:
        return Refit(
            [
                Observation(self._prior(c), peak, 3 * _MIB + 0.03 * self._activations(c).value)
                for c, peak in peaks.items()
            ]
        )

    def _live_of(self, candidate: Candidate) -> float:
        footprint = self._footprints[candidate.sharding]
        recomputed = count_recomputed(candidate.recomputation, self._survey.blocks)
        freed = footprint.freed_gradients if candidate.accumulation == 1 and not self._has_further_passes else 0
        return self._variants.peak(candidate, recomputed, sharded=footprint.shards_gradients, freed=freed)

    def _activations(self, candidate: Candidate) -> Prior:
        live, device = self._live(candidate), self._survey.device
        taken, slack = Prior(), slack_bytes(self._variants.working_set(candidate), device)
        taken.add("activations", live, 0.08)
        taken.add("slack", slack, _SLACK[device][1])
        taken.add("slack of tiles", slack * (candidate.tiling != "none"), _SLACK[device][1])  # each leaves holes anew
        taken.add_deviation(f"holes of {candidate}", 0.15 * (taken.value - live))  # how they fall is largely chance
        return taken

    def creep(self, candidate: Candidate, peak: float) -> float:
        """How far a long run's peak may come to lie above this one, as the allocator's holes fall differently."""
        if self._survey.device == "cuda":  # there the peak leaves the holes out
            return _CREEP_OF_ACTIVATIONS * self._activations(candidate).value
        live = self._live(candidate)
        return _CREEP_OF_HOLES * max(peak - self._overhead - self._footprints[candidate.sharding].device - live, 0)

    def offloaded(self, candidate: Candidate) -> float:
        """The bytes of activations that wait off the device."""
        return candidate.load.micro_batch * self._variants.real.most("offloaded") * candidate.load.offloads

    def _work_out(self, candidate: Candidate) -> Prior:
        state, activations = self._footprints[candidate.sharding].device, self._activations(candidate)
        peak, taken = Prior(self._overhead, {"overhead": 10 * _MIB}).combined(activations), activations.value
        peak.add("state", state, 0.015)
        peak.add_deviation(str(candidate.sharding), 0.01 * state)
        peak.add_deviation(f"micro-batch {candidate.micro_batch}", 0.04 * taken)
        peak.add_deviation("recomputation", 0.1 * taken * candidate.recomputation)
        peak.add_deviation(f"keep {candidate.keep}", 0.05 * taken * (candidate.keep != "none"))
        if not self._variants.is_profiled(candidate):
            unsure = 0.08 if self._variants.is_traced(candidate) else 0.3
            peak.add_deviation(
                f"tiling {candidate.tiling}", unsure * taken * (candidate.tiling != self._profiled.tiling)
            )
            peak.add_deviation(f"mesh {candidate.mesh}", unsure * taken * (candidate.mesh != self._profiled.mesh))
        peak.add_deviation("compiled", 0.15 * taken * candidate.compile)  # the trace never is
        peak.add("the compiler", _COMPILER[self._survey.device] * (candidate.compile - self._profiled.compile), 0.7)
        if self._survey.device == "cpu":  # beside a GPU these buffers are the host's
            on_disk = (candidate.offload_activations == "nvme") - (self._profiled.offload_activations == "nvme")
            peak.add("buffers for the disk", BOUNCE_RING_BYTES * on_disk, 0.1)
        return peak

    def saving(self, candidate: Candidate, other: Candidate) -> float:
        """By the plan and the trace alone, without the trials' noise."""
        return self._prior(other).value - self._prior(candidate).value

    def peak(self, candidate: Candidate) -> Estimate:
        mean, deviation = self._refit.estimate(self._prior(candidate))
        return Estimate(max(mean, self._survey.startup_peak), deviation)
