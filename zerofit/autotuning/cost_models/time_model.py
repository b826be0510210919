"""A step's time: the replayed passes, plus the planned traffic at the measured rates, less what overlaps."""

import functools
import statistics
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.cost_models.pass_times import FIXED_SAMPLES, RECOMPUTING, PassTimes
from zerofit.autotuning.cost_models.refit import Estimate, Observation, Prior, Refit
from zerofit.autotuning.cost_models.traffic_times import TrafficTimes
from zerofit.autotuning.cost_models.variants import Variants
from zerofit.autotuning.findings import Pass, Survey
from zerofit.autotuning.space import base_of
from zerofit.autotuning.trial import Trial
from zerofit.config.activations import count_recomputed

NOISE = 0.03
"""Between two launches of one config."""
_COMPUTE_DEVIATION = 0.2
# The share of the computation that compiling saves, with its deviation. Only a trial shows it.
_COMPILING = {"cpu": (0.03, 0.08), "cuda": (0.15, 0.12)}
_COMPILED_CALL_SECONDS = {"cpu": 3e-4, "cuda": 0.0}


def noise_of(trial: Trial) -> float:
    """Of its step time, in seconds."""
    seconds, steps = trial.step_seconds, trial.scaled_steps
    spread = 1.5 * statistics.median(abs(step - seconds) for step in steps)
    return float(np.hypot(NOISE * seconds, spread / len(steps) ** 0.5))


class TimeModel:
    def __init__(self, survey: Survey, profile: Trial, trials: Sequence[Trial]) -> None:
        assert profile.candidate and profile.findings.calibration
        self._survey, self._profiled, self._variants = survey, profile.candidate, Variants(profile)
        self._traffic = TrafficTimes(survey, profile.findings.calibration.rates, self._variants)
        # As in a candidate with a pipeline, which the base may not have.
        self._virtual_stages = base_of(survey).pipeline.model_copy(update={"stages": 2}).per_stage
        passes = profile.findings.passes
        self._has_replays = bool(passes)
        # Shared memory's work is not waiting, so there the rates say what the traffic took.
        shares_memory = dict(survey.footprints)[self._profiled.sharding].shares_memory
        self._waits_are_known = bool(passes) and passes[0].waiting is not None and not shares_memory
        self._passes = PassTimes(passes or self._guessed_passes(profile), self._computing)
        # What the replay cannot account for is the script's own work, such as loading data. No rate may take the blame.
        self._unexplained = 0.0
        explained = (1 + _COMPUTE_DEVIATION) * self._work_out(self._profiled).value
        self._unexplained = max(profile.step_seconds - explained, 0.0)
        self._prior = functools.cache(self._work_out)
        self._lowest_share = 1.0
        """Of its prior, that any trial has taken."""
        observations = []
        for trial in trials:
            if trial.candidate and trial.findings.timing:
                update, prior = statistics.median(trial.timing.updates), self._prior(trial.candidate)
                self._lowest_share = min(self._lowest_share, trial.step_seconds / prior.value)
                observations.append(Observation(prior, trial.step_seconds, noise_of(trial)))
                observations.append(Observation(self._traffic.update(trial.candidate), update, 0.1 * update + 1e-4))
        self._refit = Refit(observations)

    def _in_a_replay(self, size: int, recomputed: float, beside: float) -> Prior:
        """The traffic that is still in a replayed pass's time."""
        replayed = replace(self._profiled, micro_batch=size)
        return self._traffic.per_pass(replayed, recomputed, beside, only_local=self._waits_are_known)

    def _computing(self, replayed: Pass) -> float:
        seconds = replayed.seconds - (replayed.waiting or 0) * self._waits_are_known
        return max(
            seconds - self._in_a_replay(replayed.micro_batch, replayed.recomputes, seconds / 2).value, seconds / 10
        )

    def _guessed_passes(self, profile: Trial) -> list[Pass]:
        own, size = self._profiled, self._profiled.micro_batch or 1
        seconds = (profile.step_seconds - statistics.median(profile.timing.updates)) / own.accumulation
        computing = self._computing(Pass(size, False, seconds))
        plain = computing / (1 + (RECOMPUTING - 1) * own.recomputation) / (size + FIXED_SAMPLES)
        return [Pass(each, False, plain * (each + FIXED_SAMPLES) + seconds - computing) for each in (1, 2**20)]

    def _one_pass(self, candidate: Candidate, recomputed: float) -> Prior:
        """Its computation, in the slowest pipeline stage."""
        size, (own, profiled) = candidate.micro_batch or 1, self._variants.pair(candidate)
        scale = own.flops / profiled.flops if profiled.flops else 1.0
        plain = self._passes.plain(size * scale) * own.largest_share
        again = recomputed * self._passes.again(candidate.keep) * plain
        again *= own.flops_again / profiled.flops_again / scale if profiled.flops_again else 1.0
        time, whole = Prior(), plain + again
        time.add("compute", plain, _COMPUTE_DEVIATION)
        time.add("recomputation", again, 0.25)
        time.add_deviation("recomputing at all", 0.02 * plain * recomputed)
        time.add_deviation(f"keep {candidate.keep}", 0.04 * plain * recomputed * (candidate.keep != "none"))
        is_on_the_curve = self._has_replays and self._passes.covers(size)
        time.add_deviation(f"micro-batch {size}", (0.05 if is_on_the_curve else 0.1) * plain)
        for part in ("loss", "mlp"):
            is_on, was_on = (each.tiling in (part, "all") for each in (candidate, self._profiled))
            time.add_deviation(f"tiled {part}", 0.05 * whole * (is_on - was_on))
        for (axis, now), before in zip(vars(candidate.mesh).items(), vars(self._profiled.mesh).values(), strict=True):
            time.add_deviation(axis, 0.08 * whole * float(np.log2(now / before)))
        if compiles := candidate.compile - self._profiled.compile:
            saved, deviation = _COMPILING[self._survey.device]
            calls = self._survey.blocks * own.largest_share * _COMPILED_CALL_SECONDS[self._survey.device]
            time.value += max(compiles * (calls - saved * whole), -whole / 2)
            time.add_deviation("compiling", compiles * deviation * whole)
        return time

    def _work_out(self, candidate: Candidate) -> Prior:
        survey, size, own = self._survey, candidate.micro_batch or 1, self._variants.pair(candidate)[0]
        recomputed = count_recomputed(candidate.recomputation, survey.blocks) / max(survey.blocks, 1)
        computing = self._one_pass(candidate, recomputed)
        one_pass = computing.combined(self._traffic.per_pass(candidate, recomputed, computing.value))
        # The replays had the profile's traffic taken out, so a wrong rate shows in them with the other sign.
        for name, amount in self._in_a_replay(size, recomputed, computing.value).deviations.items():
            one_pass.add_deviation(name, -amount * own.largest_share)
        # The first micro-batch also has to get through the other stages.
        filling = (1 / own.largest_share - 1) / self._virtual_stages
        time = self._traffic.update(candidate).combined(self._traffic.once(candidate, computing.value))
        time = time.combined(one_pass, candidate.accumulation + filling)
        time.add("the script", self._unexplained * candidate.samples / self._profiled.samples, 0.5)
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
