"""A step's time: the replayed passes, plus the planned traffic at the measured rates, less what overlaps."""

import statistics
from collections.abc import Sequence

import numpy as np

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.findings import Footprint, Survey
from zerofit.autotuning.trial import Trial
from zerofit.config.activations import count_recomputed

NOISE = 0.03
"""Between two launches of one config."""
# How far each measured rate may be from what a step gets. An optimizer may do much more than touch its memory.
_DEVIATIONS = {
    "collectives": 1.0,
    "gather": 0.4,
    "reduce": 0.4,
    "between": 0.6,
    "host": 0.3,
    "disk": 0.3,
    "copy": 0.4,
    "update": 1.0,
    "rebinds": 0.7,
}
_COMPUTE_DEVIATION = 0.2
# Ranks that gather in every block wait for the slowest each time. This is that time, as a share of the computation.
_WAITING = {"cpu": 0.08, "cuda": 0.01}
# Where nothing could be replayed: a second forward is a third of a pass, and a pass costs a sample more than it has.
_RECOMPUTING, _FIXED_SAMPLES = 1.3, 1.0


def noise_of(trial: Trial) -> float:
    """Of its step time, in seconds."""
    seconds, steps = trial.step_seconds, trial.scaled_steps
    spread = 1.5 * statistics.median(abs(step - seconds) for step in steps)
    return float(np.hypot(NOISE * seconds, spread / len(steps) ** 0.5))


def _smoothed(curve: dict[int, float]) -> dict[int, float]:
    """Halfway to a straight line, since each size was timed only a few times."""
    if len(curve) < 3:
        return curve
    sizes, seconds = np.array(list(curve)), np.array(list(curve.values()))
    line = np.polyval(np.polyfit(sizes, seconds, 1, w=1 / seconds), sizes)
    return dict(zip(curve, (seconds + line.clip(seconds / 2)) / 2, strict=True))


def _reconciled(plain: dict[int, float], recomputed: dict[int, float]) -> dict[bool, dict[int, float]]:
    """Both curves at all sizes. What recomputing adds is a small difference of noisy times, so it is pooled."""
    plain, recomputed = _smoothed(plain), _smoothed(recomputed)
    ratios = {size: recomputed[size] / plain[size] for size in plain if size in recomputed}
    usual = statistics.mean([_RECOMPUTING, *ratios.values()])
    curves: dict[bool, dict[int, float]] = {False: {}, True: {}}
    for size in sorted({*plain, *recomputed}):
        ratio = max((usual + ratios.get(size, usual)) / 2, 1.02)
        timed = [curve[size] / ratio**on for on, curve in enumerate((plain, recomputed)) if size in curve]
        curves[False][size] = float(statistics.mean(timed))
        curves[True][size] = ratio * curves[False][size]
    return curves


class TimeModel:
    def __init__(self, survey: Survey, profile: Trial, trials: Sequence[Trial]) -> None:
        assert profile.candidate and profile.findings.calibration
        self._blocks, self._footprints = survey.blocks, dict(survey.footprints)
        self._rates, self._profiled = profile.findings.calibration.rates, profile.candidate
        self._waiting = _WAITING[survey.device]
        self._curves = self._compute_curves(profile)
        # What the replay cannot account for is the script's own work, such as loading data. No rate may take the blame.
        self._unexplained = 0.0
        explained = (1 + _COMPUTE_DEVIATION) * self._prior(self._profiled).value
        self._unexplained = max(profile.step_seconds - explained, 0.0)
        self._lowest_share = min(profile.step_seconds / self._prior(self._profiled).value, 1.0)
        """Of its prior, that any trial has taken."""
        observations = []
        for trial in trials:
            if trial.candidate and trial.findings.timing:
                update, noise = statistics.median(trial.timing.updates), noise_of(trial)
                prior = self._prior(trial.candidate)
                self._lowest_share = min(self._lowest_share, trial.step_seconds / prior.value)
                observations.append(Observation(prior, trial.step_seconds, noise))
                observations.append(Observation(self._update(trial.candidate), update, 0.1 * update + 1e-4))
        self._refit = Refit(observations)

    def _moving(self, footprint: Footprint, moves: dict[str, int], beside: float = 0.0) -> Prior:
        """The time that the moves add to `beside` seconds of computation."""
        rates, time, hideable = self._rates, Prior(), 0.0
        for move, count in moves.items():
            name, rate = move, rates.seconds.get(move, 0.0)
            if footprint.shares_memory and move in rates.shared_seconds:
                name, rate = f"shared {move}", rates.shared_seconds[move]
            elif footprint.inside_a_host and move in rates.near_seconds:
                name, rate = f"near {move}", rates.near_seconds[move]
            elif footprint.updates_on_host and move == "update":
                name, rate = "host update", rates.host_update_seconds
            overlaps = move in ("reduce", "between") or (move in ("gather", "host", "disk") and footprint.prefetches)
            if overlaps and not name.startswith("shared"):
                hideable += count * rate
            time.add(name, count * rate, _DEVIATIONS[move])
        if "collectives" in moves:
            time.add("waiting", self._waiting * beside, 1.0)
        time.value -= rates.overlap * min(hideable, beside)
        time.add_deviation("overlap", 0.25 * min(hideable, beside))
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
        return _reconciled(curves[False], curves[True])

    def _pass_seconds(self, size: int, *, recomputes: bool) -> float:
        sizes, seconds = map(list, zip(*self._curves[recomputes].items(), strict=True))
        if size <= sizes[-1]:
            return float(np.interp(size, sizes, seconds))
        per_sample = seconds[-1] / sizes[-1]
        slope = (seconds[-1] - seconds[-2]) / (sizes[-1] - sizes[-2]) if len(sizes) > 1 else 0.7 * per_sample
        return float(seconds[-1] + min(max(slope, per_sample / 2), per_sample) * (size - sizes[-1]))

    def _prior(self, candidate: Candidate) -> Prior:
        size, passes = candidate.micro_batch or 1, candidate.accumulation
        footprint = self._footprints[candidate.sharding]
        share = count_recomputed(candidate.recomputation, self._blocks) / max(self._blocks, 1)
        plain = self._pass_seconds(size, recomputes=False)
        again = share * (self._pass_seconds(size, recomputes=True) - plain)
        time = self._update(candidate).combined(self._moving(footprint, footprint.once, plain / 2))
        time = time.combined(self._moving(footprint, footprint.per_pass, plain + again), passes)
        # The curves had the profile's traffic taken out, so a wrong rate shows in them with the other sign.
        profiled = self._footprints[self._profiled.sharding]
        for name, amount in self._moving(profiled, profiled.per_pass, plain + again).deviations.items():
            time.add_deviation(name, -passes * amount)
        time.add("compute", passes * plain, _COMPUTE_DEVIATION)
        time.add("the script", self._unexplained * candidate.samples / self._profiled.samples, 0.5)
        time.add("recomputation", passes * again, 0.25)
        time.add_deviation("recomputing at all", 0.02 * passes * plain * share)
        is_on_the_curve = size <= max(self._curves[False]) < 2**20
        time.add_deviation(f"micro-batch {size}", (0.05 if is_on_the_curve else 0.1) * passes * plain)
        time.add_deviation(str(candidate.sharding), 0.02 * time.value)
        return time

    def seconds(self, candidate: Candidate) -> Estimate:
        prior = self._prior(candidate)
        mean, deviation = self._refit.estimate(prior)
        # Far from the trials, a linear correction can make a part cost less than nothing.
        return Estimate(max(mean, prior.value * self._lowest_share / 2), deviation)

    def lead(self, candidate: Candidate, other: Candidate, ratio: float) -> Estimate:
        """`ratio` times the other's time, less the candidate's. What the two share does not make it less sure."""
        return self._refit.estimate(Prior().combined(self._prior(other), ratio).combined(self._prior(candidate), -1))
