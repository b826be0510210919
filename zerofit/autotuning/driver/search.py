"""Decides, from the trials so far, what to try next, what has won, and why the others lost. It launches nothing."""

import functools
import itertools
import math
from collections.abc import Sequence
from statistics import NormalDist

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.choices import Fixes
from zerofit.autotuning.cost_models.memory_model import MemoryModel
from zerofit.autotuning.cost_models.refit import Estimate
from zerofit.autotuning.cost_models.time_model import NOISE, TimeModel, noise_of
from zerofit.autotuning.driver.obstacles import HOPE, Obstacles
from zerofit.autotuning.driver.profiles import by_need, profile_tests
from zerofit.autotuning.driver.shortlist import by_promise
from zerofit.autotuning.driver.simplicity import handicap
from zerofit.autotuning.space import Space, base_of
from zerofit.autotuning.trial import Trial
from zerofit.errors import ConfigError

_LAUNCHES, _LAUNCHES_WITH_A_MESH = 6, 8
_SHORTLISTED_OF_A_GROUP = 16
# As HOPE, for a peak: when nothing else may fit, and when there is a winner to fall back on.
_LAST_HOPE, _LONG_SHOT = 1.5, 2.5
_UNLIKELY = 0.1


class Search:
    def __init__(self, trials: Sequence[Trial], fixes: Fixes, memory_limit: int | None) -> None:
        """The first trial is the base's, and has a survey."""
        assert trials[0].findings.survey
        self.trials, self.survey, self._fixes = trials, trials[0].findings.survey, fixes
        self.base, self.limit = base_of(self.survey), memory_limit or self.survey.default_limit
        self.candidates = Space(self.survey, fixes, trials)
        self.tried = {trial.candidate: trial for trial in trials}
        self.profile = next((trial for trial in trials if trial.findings.calibration), None)
        memory = self.memory if self.profile else None
        self.obstacles = Obstacles(self.survey, self.candidates, trials, self.limit, memory)

    @property
    def is_calibrated(self) -> bool:
        return self.profile is not None

    @functools.cached_property
    def memory(self) -> MemoryModel:
        assert self.profile
        return MemoryModel(self.survey, self.profile, self.trials)

    @functools.cached_property
    def time(self) -> TimeModel:
        assert self.profile
        return TimeModel(self.survey, self.profile, self.trials)

    def global_batch(self, candidate: Candidate) -> int:
        return candidate.samples * self.survey.batches(candidate.mesh)

    def throughput(self, candidate: Candidate, seconds: float) -> float:
        return self.global_batch(candidate) / seconds

    def _work(self, candidate: Candidate) -> int:
        """What the metric divides a step's time by."""
        return self.global_batch(candidate) if self.base.autotuning.metric == "throughput" else 1

    def _weight(self, candidate: Candidate) -> float:
        """What a step's time is multiplied by, to choose by."""
        return (1 + handicap(candidate)) / self._work(candidate)

    def cost(self, trial: Trial) -> float:
        assert trial.candidate
        return trial.step_seconds / self._work(trial.candidate)

    def _predicted_cost(self, candidate: Candidate) -> float:
        return self.time.seconds(candidate).mean / self._work(candidate)

    def _score(self, candidate: Candidate, hope: float = 0.0) -> float:
        """The lower the better."""
        mean, deviation = self.time.seconds(candidate)
        return (mean - hope * min(deviation, mean / 10)) * self._weight(candidate)

    def _measured_score(self, trial: Trial) -> float:
        assert trial.candidate
        return trial.step_seconds * self._weight(trial.candidate)

    def _is_as_good(self, trial: Trial, other: Trial) -> bool:
        """Within two standard deviations, and never worse than a starting config that could win."""
        if self.trials[0] in self._eligible and self._measured_score(trial) > self._measured_score(self.trials[0]):
            return False
        noise = math.hypot(*(noise_of(each) / each.step_seconds for each in (trial, other)))
        return self._measured_score(trial) <= (1 + 2 * noise) * self._measured_score(other)

    @functools.cached_property
    def _eligible(self) -> list[Trial]:
        ran = [t for t in self.trials if t.result == "ok" and t.candidate and t.candidate in self.candidates]
        return list(filter(self.obstacles.has_margin, ran))

    @functools.cached_property
    def winner(self) -> Trial | None:
        """The models, and then simplicity, settle what the noise leaves open."""
        best = min(self._eligible, key=self._measured_score, default=None)
        if not best or not self.is_calibrated:
            return best
        close = {t.candidate: t for t in self._eligible if t.candidate and self._is_as_good(t, best)}
        return close[min(close, key=self._score)]

    def _lead(self, candidate: Candidate) -> Estimate:
        """Over the winner, as a share of the candidate's own time."""
        assert self.winner and self.winner.candidate
        best = self.winner.candidate
        lead = self.time.lead(candidate, best, self._weight(best) / self._weight(candidate))
        return Estimate(*(each / self.time.seconds(candidate).mean for each in lead))

    def _could_win(self, candidate: Candidate) -> bool:
        """By more than the noise, if the models are off by two standard deviations in its favour. One that is unlikely
        to fit must promise that much more."""
        mean, deviation = self._lead(candidate)
        return min(self.obstacles.chance_of_fitting(candidate) / _UNLIKELY, 1) * (mean + 2 * deviation) > NOISE

    def _expected_improvement(self, candidate: Candidate) -> float:
        mean, deviation = self._lead(candidate)
        lead = NormalDist(mean, max(deviation, 1e-6))
        return self.obstacles.chance_of_fitting(candidate) * (mean * (1 - lead.cdf(0)) + lead.variance * lead.pdf(0))

    def shortlist(self, hope: float = HOPE) -> list[Candidate]:
        """Of each group, the most promising that have not been tried and that nothing rules out."""
        found: list[Candidate] = []
        score, peak = (
            functools.partial(self._score, hope=HOPE),
            functools.partial(self.obstacles.hopeful_peak, hope=hope),
        )
        for group in self.candidates.groups:
            in_order = by_promise(group, score, peak, 1.03 * self.limit)
            open_ones = (each for each in in_order if each not in self.tried and not self.obstacles.against(each, hope))
            found += itertools.islice(open_ones, _SHORTLISTED_OF_A_GROUP)
        return found

    def frugal(self) -> Candidate | None:
        """The one that needs the least memory, and that no failed trial speaks against."""
        firsts: dict[object, Candidate] = {}
        for candidate in by_need(self.candidates, self.survey):
            if not self.obstacles.lacks_room(candidate) and (
                candidate in self.tried or not self.obstacles.blame.trial_against(candidate)
            ):
                firsts.setdefault((candidate.mesh, candidate.tiling, candidate.load.offloads), candidate)
        leanest = sorted(firsts.values(), key=self.obstacles.hopeful_peak) if self.is_calibrated else firsts.values()
        return next(iter(leanest), None)

    def _next_profile(self) -> Candidate | None:
        """A pipeline's passes cannot be replayed, so it is predicted from a profile without one."""
        try:
            space = Space(self.survey, {**self._fixes, "pipeline_stages": [1]}, self.trials)
        except ConfigError:  # the batch is too small to give each rank its own
            return None
        ranked = [candidate for candidate in by_need(space, self.survey) if not self.obstacles.lacks_room(candidate)]
        options = (next(filter(test, ranked), None) for test in profile_tests(self.survey, self.trials))
        return next(
            (c for c in options if c and c not in self.tried and self.obstacles.least_need(c) < self.limit), None
        )

    @property
    def most_launches(self) -> int:
        has_meshes = len({group.shardings[0].mesh for group in self.candidates.groups}) > 1
        usual, section = _LAUNCHES_WITH_A_MESH if has_meshes else _LAUNCHES, self.base.autotuning
        asked = section.tuner_num_trials if "tuner_num_trials" in section.model_fields_set else usual
        return asked if self.winner else max(asked, usual)

    def _to_find_a_fit(self) -> list[Candidate]:
        open_ones = self.shortlist() or self.shortlist(_LAST_HOPE)
        if open_ones and len(self.trials) < self.most_launches - 1:
            return open_ones
        sure = [c for c in open_ones if self.obstacles.need(c, sum(self.memory.peak(c))) <= self.limit]
        return sure or [c for c in [self.frugal()] if c and c not in self.tried] or open_ones

    def _unexplored_first(self, candidates: list[Candidate]) -> list[Candidate]:
        """Behind a slow link a pass is nearly all traffic, and says little about a pass that stays inside a host."""
        timed = {t.candidate.sharding.shard_size for t in self.trials if t.candidate and t.findings.timing}
        return [candidate for candidate in candidates if candidate.sharding.shard_size not in timed] or candidates

    def next(self) -> Candidate | None:
        """Until the models are calibrated, what it gives is to be profiled."""
        if len(self.trials) >= self.most_launches:
            return None
        if not self.is_calibrated:
            return self._next_profile()
        if not self.winner:
            score = functools.partial(self._score, hope=HOPE)
            return min(self._unexplored_first(self._to_find_a_fit()), key=score, default=None)
        shortlisted = dict.fromkeys([*self.shortlist(), *self.shortlist(_LONG_SHOT)])
        rivals = list(filter(self._could_win, shortlisted))
        return max(self._unexplored_first(rivals), key=self._expected_improvement, default=None)

    def why_it_lost(self, candidate: Candidate) -> str:
        winner, trial = self.winner, self.tried.get(candidate)
        if trial and trial.result != "ok":
            return f"{trial.result}: {trial.cause}"
        if trial and candidate not in self.candidates:
            return "outside the search"
        if trial and not self.obstacles.has_margin(trial):
            return "measured too close to the limit for a long run"
        if not trial and not self.is_calibrated:
            return "not tried, and no profile ran to predict it"
        if not trial and (obstacle := self.obstacles.against(candidate)):
            return obstacle
        if not winner or not winner.candidate:
            return "not tried"
        if trial is winner:
            return "won"
        is_fiddlier = handicap(candidate) > handicap(winner.candidate)
        tie = "within the noise of the winner" + ", which is simpler" * is_fiddlier
        if trial:
            slower = self.cost(trial) / self.cost(winner) - 1
            return f"measured {slower:.0%} slower" if slower > NOISE else f"measured {tie}"
        slower = self._predicted_cost(candidate) / self._predicted_cost(winner.candidate) - 1
        if self._could_win(candidate):
            return f"predicted {abs(slower):.0%} {'slower' if slower > 0 else 'faster'}, but the search ended first"
        return f"predicted {slower:.0%} slower" if slower > NOISE else f"predicted {tie}"
