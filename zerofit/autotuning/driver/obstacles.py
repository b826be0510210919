"""What rules a candidate out, however fast it is: memory, room on the host or the disk, and failed trials."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.memory_model import MemoryModel
from zerofit.autotuning.driver.blame import Blame
from zerofit.autotuning.findings import Survey
from zerofit.autotuning.space import Space
from zerofit.autotuning.trial import Trial
from zerofit.errors import size_text

_CREEP_OF_ALL = 0.01
HOPE = 0.5
"""In standard deviations, how far a prediction is read in a candidate's favour."""


class Obstacles:
    def __init__(
        self, survey: Survey, space: Space, trials: Sequence[Trial], limit: int, memory: MemoryModel | None
    ) -> None:
        """There is no `memory` before a profile has run."""
        self._survey, self._trials, self._limit, self._memory = survey, trials, limit, memory
        self._space, self._footprints, self.blame = space, dict(survey.footprints), Blame(trials)
        rates = (trial.findings.calibration.rates for trial in trials if trial.findings.calibration)
        self._has_disk = bool(survey.disk_room) and all(each.seconds["disk"] for each in rates)

    def with_margin(self, candidate: Candidate, peak: float) -> float:
        """The limit that a long run needs."""
        return peak * (1 + _CREEP_OF_ALL) + (self._memory.creep(candidate, peak) if self._memory else 0)

    def has_margin(self, trial: Trial) -> bool:
        assert trial.candidate
        return max(trial.peak, self.with_margin(trial.candidate, trial.timing.steady_peak)) <= self._limit

    def need(self, candidate: Candidate, peak: float) -> float:
        """For a predicted peak. That of the start-up does not creep."""
        return self.with_margin(candidate, peak) if peak > self._survey.startup_peak else peak

    def chance_of_fitting(self, candidate: Candidate) -> float:
        assert self._memory
        mean, deviation = self._memory.peak(candidate)
        usual, higher = (self.need(candidate, peak) for peak in (mean, mean + deviation))
        return NormalDist(usual, max(higher - usual, 1)).cdf(self._limit)

    def least_need(self, candidate: Candidate) -> int:
        """Without activations, for when no profile has run."""
        return max(self._survey.startup_peak, self._survey.without_model + self._footprints[candidate.sharding].device)

    def hopeful_peak(self, candidate: Candidate, hope: float = HOPE) -> float:
        assert self._memory
        mean, deviation = self._memory.peak(candidate)
        return mean - hope * deviation

    def _offloaded(self, candidate: Candidate, device: str) -> float:
        return self._memory.offloaded(candidate) if self._memory and candidate.offload_activations == device else 0

    def _on_the_host(self, candidate: Candidate) -> float:
        return (
            self._footprints[candidate.sharding].host + self._offloaded(candidate, "cpu") * self._survey.has_host_tier
        )

    def lacks_room(self, candidate: Candidate) -> str | None:
        survey = self._survey
        if candidate.uses_disk and not self._has_disk:
            return f"{survey.swap_folder} cannot hold a swap file"
        for tier, need, room in (
            ("host", self._on_the_host(candidate), survey.host_room),
            ("disk", self._footprints[candidate.sharding].disk + self._offloaded(candidate, "nvme"), survey.disk_room),
        ):
            if need > (room or 0):
                return f"needs {size_text(need)} on the {tier}, which has {size_text(room or 0)}"
        return None

    def _offloads_in_vain(self, candidate: Candidate) -> bool:
        """Such a trial could still have luck with the allocator's holes, and win."""
        assert self._memory
        without = replace(candidate, offload_activations="none")
        return candidate != without and self._memory.saving(candidate, without) <= 0 and without in self._space

    def against(self, candidate: Candidate, hope: float = HOPE) -> str | None:
        """Why it is not worth a trial."""
        assert self._memory
        if number := self.blame.trial_against(candidate):
            return f"has what was new in trial {number}, which failed"
        if problem := self.lacks_room(candidate):
            return problem
        if self._offloads_in_vain(candidate):
            return "predicted to save no memory by offloading its activations"
        mean, at_start_up = self._memory.peak(candidate).mean, self._survey.startup_peak
        if (hopeful := self.hopeful_peak(candidate, hope)) > self._limit:
            return f"predicted {size_text(mean - self._limit)} over the limit"
        if self.need(candidate, hopeful) > self._limit:
            return "predicted too close to the limit for a long run"
        for number, trial in enumerate(self._trials, 1):
            if not trial.candidate or trial.result != "out of memory":
                continue
            if trial.filled_the_host:
                if self._on_the_host(candidate) >= self._on_the_host(trial.candidate) > 0:
                    return f"needs at least as much of the host as trial {number}, which ran out"
            elif mean * (1 + _CREEP_OF_ALL) >= self._memory.peak(trial.candidate).mean > at_start_up:
                return f"needs as much memory as trial {number}, which ran out"
        return None
