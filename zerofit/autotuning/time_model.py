"""A step's time: the replayed passes, plus the planned traffic at the measured rates, less what overlaps."""

import statistics
from collections.abc import Sequence

import numpy as np

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Footprint, Survey
from zerofit.autotuning.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.trials import Trial
from zerofit.config.offload import count_recomputed

NOISE = 0.03
"""Between two launches of one config."""
# How far each measured rate may be from what a step gets. An optimizer may do much more than touch its memory.
_DOUBTS = {
    "collectives": 0.6,
    "gather": 0.4,
    "reduce": 0.4,
    "host": 0.3,
    "disk": 0.3,
    "copy": 0.4,
    "update": 1.0,
    "rebinds": 0.7,
}
# Where nothing could be replayed: a second forward is a third of a pass, and a pass costs a sample more than it has.
_RECOMPUTING, _FIXED_SAMPLES = 1.3, 1.0


class TimeModel:
    def __init__(self, survey: Survey, profile: Trial, trials: Sequence[Trial]) -> None:
        assert profile.candidate and profile.findings.calibration
        self._blocks, self._footprints = survey.blocks, dict(survey.footprints)
        self._rates, self._profiled = profile.findings.calibration.rates, profile.candidate
        self._curves = self._compute_curves(profile)
        observations = []
        for trial in trials:
            if trial.candidate and trial.findings.timing:
                update, noise = statistics.median(trial.timing.updates), NOISE * trial.step_seconds
                observations.append(Observation(self._prior(trial.candidate), trial.step_seconds, noise))
                observations.append(Observation(self._update(trial.candidate), update, 0.1 * update + 1e-4))
        self._refit = Refit(observations)

    def _moving(self, footprint: Footprint, moves: dict[str, int], beside: float = 0.0) -> Prior:
        """The time that the moves add to `beside` seconds of computation."""
        rates, time, hideable = self._rates, Prior(), 0.0
        for move, count in moves.items():
            name, rate = move, rates.seconds.get(move, 0.0)
            if footprint.shares_memory and move in rates.shared_seconds:
                name, rate = f"shared {move}", rates.shared_seconds[move]
            elif footprint.updates_on_host and move == "update":
                name, rate = "host update", rates.host_update_seconds
            elif move == "reduce" or (move in ("gather", "host") and footprint.prefetches):
                hideable += count * rate
            time.add(name, count * rate, _DOUBTS[move])
        time.value -= rates.overlap * min(hideable, beside)
        time.doubt("overlap", 0.25 * min(hideable, beside))
        return time

    def _update(self, candidate: Candidate) -> Prior:
        footprint = self._footprints[candidate.sharding]
        return self._moving(footprint, footprint.update)

    def _compute_curves(self, profile: Trial) -> dict[bool, dict[int, float]]:
        """Without and with recomputation, a pass's seconds by size, free of the traffic of the profile's sharding."""
        candidate, passes = self._profiled, profile.findings.passes
        footprint = self._footprints[candidate.sharding]

        def computing(seconds: float) -> float:
            return max(seconds - self._moving(footprint, footprint.per_pass, seconds / 2).value, seconds / 10)

        curves = {on: {size: computing(time) for size, its, time in passes if its == on} for on in (False, True)}
        if not passes:
            size = candidate.micro_batch or 1
            seconds = (profile.step_seconds - statistics.median(profile.timing.updates)) / candidate.accumulation
            plain = computing(seconds) / (1 + (_RECOMPUTING - 1) * candidate.recomputation)
            curves[False] = {each: plain * (each + _FIXED_SAMPLES) / (size + _FIXED_SAMPLES) for each in (1, 2**20)}
        ratios = [curves[True][size] / curves[False][size] for size in curves[True] if size in curves[False]]
        ratio = max(statistics.median(ratios), 1.0) if ratios else _RECOMPUTING
        # Each size was timed only a few times, so the two curves are made to agree on what recomputing costs.
        plain_sizes = {*curves[False], *curves[True]}
        plain_curve = {
            size: statistics.mean(curves[on][size] / ratio**on for on in curves if size in curves[on])
            for size in sorted(plain_sizes)
        }
        return {False: plain_curve, True: {size: ratio * time for size, time in plain_curve.items()}}

    def _pass_seconds(self, size: int, *, recomputes: bool) -> float:
        sizes, seconds = map(list, zip(*self._curves[recomputes].items(), strict=True))
        if size <= sizes[-1]:
            return float(np.interp(size, sizes, seconds))
        per_sample = seconds[-1] / sizes[-1]
        slope = (seconds[-1] - seconds[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else 0.7 * per_sample
        return float(seconds[-1] + min(max(slope, per_sample / 2), per_sample) * (size - sizes[-1]))

    def _prior(self, candidate: Candidate) -> Prior:
        size, passes, footprint = (
            candidate.micro_batch or 1,
            candidate.accumulation,
            self._footprints[candidate.sharding],
        )
        share = count_recomputed(candidate.recomputation, self._blocks) / max(self._blocks, 1)
        plain = self._pass_seconds(size, recomputes=False)
        again = share * (self._pass_seconds(size, recomputes=True) - plain)
        time = self._update(candidate).combined(self._moving(footprint, footprint.once, plain / 2))
        time = time.combined(self._moving(footprint, footprint.per_pass, plain + again), passes)
        # The curves had the profile's traffic taken out, so a wrong rate shows in them with the other sign.
        profiled = self._footprints[self._profiled.sharding]
        for name, amount in self._moving(profiled, profiled.per_pass, plain + again).doubts.items():
            time.doubt(name, -passes * amount)
        time.add("compute", passes * plain, 0.2)
        time.add("recomputation", passes * again, 0.25)
        time.doubt("recomputing at all", 0.02 * passes * plain * share)
        time.doubt(f"micro-batch {size}", (0.04 if size <= max(self._curves[False]) < 2**20 else 0.08) * passes * plain)
        time.doubt(str(candidate.sharding), 0.02 * time.value)
        return time

    def seconds(self, candidate: Candidate) -> Estimate:
        prior = self._prior(candidate)
        mean, deviation = self._refit.estimate(prior)
        return Estimate(max(mean, prior.value / 10), deviation)

    def lead(self, candidate: Candidate, other: Candidate, ratio: float) -> Estimate:
        """`ratio` times the other's time, less the candidate's. What the two share does not make it less sure."""
        return self._refit.estimate(Prior().combined(self._prior(other), ratio).combined(self._prior(candidate), -1))
