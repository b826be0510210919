"""Decides, from the trials so far, what to try next, what has won, and why the others lost. It launches nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import asdict

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.memory_model import MemoryModel
from zerofit.autotuning.cost_models.time_model import NOISE, TimeModel, noise_of
from zerofit.autotuning.space import Fixes, base_of, candidates_of
from zerofit.autotuning.trial import Trial
from zerofit.errors import size_text

# A long run's peak creeps above a trial's, as the allocator's holes fall differently.
_CREEP_OF_ACTIVATIONS, _CREEP_OF_ALL = 0.1, 0.01


def _traits(candidate: Candidate) -> set[tuple[str, object]]:
    """What could make a script fail. A feature that is off cannot."""
    traits = asdict(candidate.sharding) | {
        "micro_batch": candidate.micro_batch,
        "recomputes": candidate.recomputation > 0,
    }
    return {(name, value) for name, value in traits.items() if value is not False and value != "none"}


class Search:
    def __init__(self, trials: Sequence[Trial], fixes: Fixes, memory_limit: int | None) -> None:
        """The first trial is the base's, and has a survey."""
        assert trials[0].findings.survey
        self.trials, self.survey = trials, trials[0].findings.survey
        self.base, self.limit = base_of(self.survey), memory_limit or self.survey.default_limit
        self.candidates = candidates_of(self.survey, fixes)
        self._footprints = dict(self.survey.footprints)
        self.tried = {trial.candidate: trial for trial in trials}
        self.profile = next((trial for trial in trials if trial.findings.calibration), None)

    @property
    def is_calibrated(self) -> bool:
        return self.profile is not None

    @functools.cached_property
    def memory(self) -> MemoryModel:
        assert self.profile and self.profile.findings.calibration
        return MemoryModel(self.survey, self.profile.findings.calibration, self.trials)

    @functools.cached_property
    def time(self) -> TimeModel:
        assert self.profile
        return TimeModel(self.survey, self.profile, self.trials)

    def throughput(self, candidate: Candidate, seconds: float) -> float:
        return candidate.samples * self.survey.ranks / seconds

    def _work(self, candidate: Candidate) -> int:
        """What the metric divides a step's time by."""
        return candidate.samples if self.base.autotuning.metric == "throughput" else 1

    def cost(self, trial: Trial) -> float:
        assert trial.candidate
        return trial.step_seconds / self._work(trial.candidate)

    def _with_creep(self, candidate: Candidate, peak: float) -> float:
        activations = self.memory.activations(candidate) if self.is_calibrated else 0
        return peak * (1 + _CREEP_OF_ALL) + _CREEP_OF_ACTIVATIONS * activations

    def has_margin(self, trial: Trial) -> bool:
        assert trial.candidate
        return self._with_creep(trial.candidate, trial.timing.steady_peak) <= self.limit

    def _is_as_fast(self, trial: Trial, other: Trial) -> bool:
        """Within two standard deviations, and never slower than a starting config that could win."""
        if self.trials[0] in self._eligible and self.cost(trial) > self.cost(self.trials[0]):
            return False
        noise = math.hypot(*(noise_of(each) / each.step_seconds for each in (trial, other)))
        return self.cost(trial) <= (1 + 2 * noise) * self.cost(other)

    @functools.cached_property
    def _eligible(self) -> list[Trial]:
        """One that is close to the limit can win only if no other has fitted."""
        ran = [t for t in self.trials if t.result == "ok" and t.peak <= self.limit and t.candidate in self.candidates]
        return [trial for trial in ran if self.has_margin(trial)] or ran

    @functools.cached_property
    def winner(self) -> Trial | None:
        """The models settle what the noise leaves open."""
        fastest = min(self._eligible, key=self.cost, default=None)
        if not fastest or not self.is_calibrated:
            return fastest
        close = {t.candidate: t for t in self._eligible if t.candidate and self._is_as_fast(t, fastest)}
        return close[min(close, key=self._cost_of)]

    def lacks_room(self, candidate: Candidate) -> str | None:
        footprint, survey = self._footprints[candidate.sharding], self.survey
        rates = self.profile and self.profile.findings.calibration and self.profile.findings.calibration.rates
        if footprint.disk and (not survey.disk_room or (rates and not rates.seconds["disk"])):
            return f"{survey.swap_folder} cannot hold a swap file"
        for tier, need, room in (
            ("host", footprint.host, survey.host_room),
            ("disk", footprint.disk, survey.disk_room),
        ):
            if need > (room or 0):
                return f"needs {size_text(need)} on the {tier}, which has {size_text(room or 0)}"
        return None

    def _obstacle(self, candidate: Candidate) -> str | None:
        """Why it is not worth a trial, however fast."""
        if problem := self.lacks_room(candidate):
            return problem
        mean, deviation = self.memory.peak(candidate)
        if (hopeful := mean - deviation / 2) > self.limit:
            return f"predicted {size_text(mean - self.limit)} over the limit"
        if self._with_creep(candidate, hopeful) > self.limit and hopeful > self.survey.startup_peak:
            return "predicted too close to the limit for a long run"
        proven = set().union(*(_traits(t.candidate) for t in self.trials if t.candidate and t.findings.timing))
        for number, trial in enumerate(self.trials, 1):
            if not trial.candidate or trial.result == "ok":
                continue
            if trial.filled_the_host:
                if self._footprints[candidate.sharding].host >= self._footprints[trial.candidate.sharding].host > 0:
                    return f"needs at least as much of the host as trial {number}, which ran out"
            elif trial.result == "out of memory":
                if mean >= self.memory.peak(trial.candidate).mean > self.survey.startup_peak:
                    return f"needs at least as much memory as trial {number}, which ran out"
            elif (suspects := _traits(trial.candidate) - proven) and suspects <= _traits(candidate):
                return f"has what was new in trial {number}, which failed"
        return None

    def _cost_of(self, candidate: Candidate, hope: float = 0.0) -> float:
        mean, deviation = self.time.seconds(candidate)
        return (mean - hope * min(deviation, mean / 10)) / self._work(candidate)

    def _could_win(self, candidate: Candidate) -> bool:
        """By more than the noise, if the models are off by two standard deviations in its favour."""
        if not (self.winner and self.winner.candidate and self.has_margin(self.winner)):
            return True
        best = self.winner.candidate
        mean, deviation = self.time.lead(candidate, best, self._work(candidate) / self._work(best))
        return mean + 2 * deviation > NOISE * self.time.seconds(candidate).mean

    def frugal(self, allowed: Callable[[Candidate], bool] = lambda _: True) -> Candidate | None:
        def need(candidate: Candidate) -> tuple[float, ...]:
            footprint = self._footprints[candidate.sharding]
            return footprint.device, candidate.micro_batch or 1, -candidate.recomputation, candidate.accumulation

        return min((c for c in self.candidates if allowed(c) and not self.lacks_room(c)), key=need, default=None)

    def least_need(self, candidate: Candidate) -> int:
        """Without activations, for when no profile has run."""
        return max(self.survey.startup_peak, self.survey.without_model + self._footprints[candidate.sharding].device)

    def _next_profile(self) -> Candidate | None:
        options = [self.frugal(lambda c: not c.sharding.uses_disk), self.frugal()]
        if any(trial.result in ("error", "time-out") for trial in self.trials):
            # Some scripts cannot run with released weights, or with a forward pass that is repeated.
            options = [
                self.frugal(lambda c: c.sharding.stage < 3 and not c.sharding.uses_disk),
                self.frugal(lambda c: not c.recomputation and not c.sharding.uses_disk),
            ]
        return next((c for c in options if c and c not in self.tried and self.least_need(c) < self.limit), None)

    def next(self) -> Candidate | None:
        """Until the models are calibrated, what it gives is to be profiled."""
        if not self.is_calibrated:
            return self._next_profile()
        most = self.base.autotuning.tuner_num_trials
        if len(self.trials) >= (most if self.winner else 2 * most):
            return None
        open_ones = [c for c in self.candidates if c not in self.tried and not self._obstacle(c) and self._could_win(c)]
        if not open_ones and not self.winner:
            open_ones = [c for c in [self.frugal()] if c and c not in self.tried]
        # Behind a slow link a pass is nearly all traffic, and says little about a pass that stays inside a host.
        timed = {t.candidate.sharding.shard_size for t in self.trials if t.candidate and t.findings.timing}
        unexplored = [candidate for candidate in open_ones if candidate.sharding.shard_size not in timed]
        return min(unexplored or open_ones, key=lambda candidate: self._cost_of(candidate, hope=0.5), default=None)

    def why_it_lost(self, candidate: Candidate) -> str:
        winner, trial = self.winner, self.tried.get(candidate)
        if trial and trial.result != "ok":
            return f"{trial.result}: {trial.cause}"
        if not trial and not self.is_calibrated:
            return "not tried, and no profile ran to predict it"
        if not trial and (obstacle := self._obstacle(candidate)):
            return obstacle
        if not winner or not winner.candidate:
            return "not tried"
        if trial is winner:
            return "won"
        if trial:
            slower = self.cost(trial) / self.cost(winner) - 1
            if candidate not in self.candidates:
                return "the starting config, which is outside the search"
            if not self.has_margin(trial) and self.has_margin(winner):
                return "measured too close to the limit for a long run"
            return f"measured {slower:.0%} slower" if slower > NOISE else "measured within the noise of the winner"
        slower = self._cost_of(candidate) / self._cost_of(winner.candidate) - 1
        if self._could_win(candidate):
            return f"predicted {abs(slower):.0%} {'slower' if slower > 0 else 'faster'}, but the search ended first"
        return f"predicted {slower:.0%} slower" if slower > NOISE else "predicted within the noise of the winner"
