"""The search on simulated GPUs, whose truth differs from what the profile measures."""

import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from zerofit import ConfigError, ZerofitError
from zerofit.autotuning.activations import Activations, Peak
from zerofit.autotuning.candidates import all_shardings, candidate_in, with_sharding
from zerofit.autotuning.driver.launching import with_flags
from zerofit.autotuning.driver.record import Files
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.findings import Calibration, Findings, Pass, Rates, Survey, Timing, TrialSpec
from zerofit.autotuning.report.conclusion import best_settings, why_nothing_won
from zerofit.autotuning.report.page import report
from zerofit.autotuning.space import candidates_of, read_fixes
from zerofit.autotuning.trial import Trial
from zerofit.autotuning.worker.survey import _shard_sizes, footprint_of
from zerofit.config import load_config
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.kinds import Reach

GIB, BLOCKS, RANKS = 2**30, 16, 8
BASE = {"train_batch_size": 128, "train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}}
MEASURED = {"collectives": 3e-5, "gather": 2e-11, "reduce": 2e-11, "host": 5e-11, "disk": 4e-10, "copy": 6e-13}
MEASURED |= {"update": 6e-13, "rebinds": 6e-5}
TRUE = {
    move: rate * factor
    for (move, rate), factor in zip(MEASURED.items(), (2, 1.3, 1.3, 1.2, 0.8, 1.5, 2, 1), strict=True)
}


def survey_of(settings, per_host=RANKS):
    with torch.device("meta"):
        model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(16384, 16384) for _ in range(BLOCKS))})
    reaches = {torch.optim.AdamW(model.parameters()): Reach.ELEMENT}
    config, sizing = load_config(settings), Sizing(model, reaches, RANKS, ranks_per_host=per_host)
    shardings = all_shardings((1, 0, 2), _shard_sizes(config, TrialSpec(), sizing))
    parts = [(sizing, sizing.plan(config))]
    footprints = [(s, footprint_of(parts, load_config(with_sharding(config, s, "/swap")))) for s in shardings]
    candidate, room = candidate_in(config, RANKS), 1000 * GIB
    return Survey(
        settings, "config", candidate, "cuda", RANKS, BLOCKS, "/swap", 80 * GIB, room, room, GIB, GIB, footprints
    )


class Cluster:
    rates = Rates(MEASURED, {}, 2e-11, 0.9)

    def __init__(self, settings=BASE, fails=lambda candidate: False):
        self.survey, self.fails, self.noise = survey_of(settings), fails, random.Random(0)
        self.footprints = dict(self.survey.footprints)

    def traced(self, recomputation):
        return GIB // 2 + int(3 * GIB * (1 - recomputation))

    def peak(self, candidate):
        activations = 1.1 * candidate.micro_batch * self.traced(candidate.recomputation)
        return int(GIB + self.footprints[candidate.sharding].device + activations)

    def true_rates(self, footprint):
        return TRUE

    def moving(self, footprint, moves, beside):
        rates = self.true_rates(footprint) | ({"update": 3e-11} if footprint.updates_on_host else {})
        seconds = {move: count * rates[move] for move, count in moves.items()}
        hideable = seconds.get("reduce", 0) + footprint.prefetches * (seconds.get("gather", 0) + seconds.get("host", 0))
        return sum(seconds.values()) - 0.7 * min(hideable, beside)

    def one_pass(self, sharding, size, recomputation):
        compute, footprint = (0.06 + 0.1 * size) * (1 + 0.3 * recomputation), self.footprints[sharding]
        return compute + self.moving(footprint, footprint.per_pass, compute)

    def seconds(self, candidate):
        footprint = self.footprints[candidate.sharding]
        update = self.moving(footprint, footprint.update, 0)
        passes = candidate.accumulation * self.one_pass(
            candidate.sharding, candidate.micro_batch, candidate.recomputation
        )
        return passes + self.moving(footprint, footprint.once, 0.05 * candidate.micro_batch) + update, update

    def trial(self, candidate, profiles, limit):
        findings = Findings(self.survey)
        if self.fails(candidate):
            return Trial(candidate, profiles, "error", "<b>a fault</b>", "Traceback <script>", 9, 0, findings)
        if self.peak(candidate) > limit:
            return Trial(candidate, profiles, "out of memory", "CUDA out of memory.", "", 9, 0, findings)
        step, update = (seconds * self.noise.gauss(1, 0.01) for seconds in self.seconds(candidate))
        findings.timing = Timing([step], [update], candidate.accumulation, GIB, self.peak(candidate), [1.0])
        if profiles:
            peaks = [[Peak(0, self.traced(count / BLOCKS))] for count in range(BLOCKS + 1)]
            findings.calibration = Calibration(Activations(peaks, peaks), GIB, self.rates)
            sizes = [(size, on) for size in (1, 2, 4) for on in (False, True)]
            findings.passes = [
                Pass(*each, self.one_pass(candidate.sharding, *each) * self.noise.gauss(1, 0.02)) for each in sizes
            ]
        return Trial(candidate, profiles, "ok", "", "", 9, self.peak(candidate), findings)

    def search(self, limit, fixes=()):
        trials = [self.trial(self.survey.candidate, True, limit)]
        while candidate := (search := Search(trials, read_fixes(fixes), limit)).next():
            trials = [*trials, self.trial(candidate, not search.is_calibrated, limit)]
        return search


@pytest.fixture(scope="module")
def cluster():
    return Cluster()


@pytest.mark.parametrize(
    ("limit_gib", "offloads"),
    [*(pytest.param(gib, False, marks=pytest.mark.slow) for gib in (140, 80)), (40, False), (20, False), (8, True)],
)
def test_winner_is_within_5_percent_of_the_best_after_at_most_6_launches(cluster, limit_gib, offloads):
    search = cluster.search(limit_gib * GIB)
    best = min(cluster.seconds(c)[0] for c in search.candidates if cluster.peak(c) <= 0.95 * limit_gib * GIB)
    winner = search.winner.candidate
    assert len(search.trials) <= 6 and cluster.peak(winner) <= limit_gib * GIB
    assert cluster.seconds(winner)[0] <= 1.05 * best
    assert (winner.sharding.offload_optimizer != "none") == offloads
    config = load_config(best_settings(search))
    assert candidate_in(config, RANKS) == winner and config.train_batch_size == 128 and config.bf16.enabled


class TwoHosts(Cluster):
    """With a link between them that is 30 times as slow."""

    far = dict.fromkeys(("gather", "reduce", "between"), 6e-10)
    rates = Rates(MEASURED | far, {}, 2e-11, 0.9, {move: MEASURED[move] for move in ("gather", "reduce")})

    def __init__(self):
        super().__init__()
        self.survey = survey_of(BASE, per_host=RANKS // 2)
        self.footprints = dict(self.survey.footprints)

    def true_rates(self, footprint):
        return TRUE | ({"between": 7e-10} if footprint.inside_a_host else dict.fromkeys(self.far, 7e-10))


@pytest.mark.slow
def test_behind_a_slow_link_the_winner_shards_inside_a_host():
    search = (cluster := TwoHosts()).search(40 * GIB)
    best = min(cluster.seconds(c)[0] for c in search.candidates if cluster.peak(c) <= 0.95 * 40 * GIB)
    assert (
        search.winner.candidate.sharding.shard_size == 4 and cluster.seconds(search.winner.candidate)[0] <= 1.05 * best
    )
    assert best_settings(search)["zero_optimization"]["shard_size"] == 4
    assert search.time.seconds(search.winner.candidate).mean == pytest.approx(search.winner.step_seconds, rel=0.1)


def test_what_made_a_trial_fail_is_not_tried_again():
    search = Cluster(fails=lambda candidate: candidate.sharding.stage == 1).search(
        80 * GIB, ["stage=0,1,2", "micro_batch"]
    )
    assert [trial.result for trial in search.trials].count("error") == 1
    assert search.winner.candidate.sharding.stage != 1
    page = report(search, "zerofit launch '<i>.py'")
    assert "&lt;b&gt;a fault" in page and "Traceback &lt;script&gt;" in page and "&lt;i&gt;.py" in page
    assert not any(tag in page for tag in ("<script", "<b>", "<i>", "http", "src="))
    assert all(f"<td>{candidate}</td>" in page for candidate in search.candidates)


def test_script_that_cannot_run_at_stage_3_is_profiled_below_it():
    search = Cluster(fails=lambda candidate: candidate.sharding.stage == 3).search(30 * GIB)
    assert [trial.result for trial in search.trials[:3]] == ["out of memory", "error", "ok"]
    assert search.winner and len(search.trials) <= 6


def test_nothing_fits_says_by_how_much(cluster):
    search = cluster.search(2 * GIB)
    # The runtime's 1 GiB, and a pool of two blocks of 0.5 GiB and of 0.3 GiB of shards.
    assert search.winner is None and len(search.trials) <= 3
    assert "at least 2.3 GiB, which is 320.1 MiB over the limit of 2.0 GiB" in why_nothing_won(search)


def test_global_batch_changes_only_within_a_given_range(cluster):
    assert {candidate.samples * RANKS for candidate in candidates_of(cluster.survey, {})} == {128}
    ranged = survey_of(BASE | {"autotuning": {"min_train_batch_size": 50, "max_train_batch_size": 320}})
    assert {candidate.samples * RANKS for candidate in candidates_of(ranged, {})} == {64, 128, 256, 320}


def test_candidates_and_fixes_narrow_the_space():
    section = {
        "candidates": {"zero_optimization.stage": [2, 3], "recomputation": 0.5},
        "max_train_micro_batch_size_per_gpu": 4,
    }
    survey = survey_of(BASE | {"autotuning": section})
    found = candidates_of(
        survey, read_fixes(["offload_optimizer", "offload-param=none", "zero_optimization.prefetch_units"])
    )
    assert [(c.sharding.stage, c.micro_batch, c.recomputation) for c in found] == [
        (s, m, 0.5) for s in (2, 3) for m in (1, 2, 4)
    ]


@pytest.mark.parametrize(
    ("fixes", "says"),
    [
        (["speed"], "does not vary that. Use stage, micro_batch"),
        (["stage=4"], "less than or equal to 3"),
        (["micro_batch=5"], "divides a rank's 16 samples"),
        (["stage=0", "offload_param=cpu"], "No stage goes with the offload"),
    ],
)
def test_impossible_fix_is_refused(cluster, fixes, says):
    with pytest.raises(ConfigError, match=says):
        candidates_of(cluster.survey, read_fixes(fixes))


def test_mapped_flags_are_set_in_place_or_added():
    arguments = ["--bs", "8", "--gas=2", "--bsx", "1", "--", "file"]
    expected = ["--bs", "4", "--gas=3", "--bsx", "1", "--total", "12", "--", "file"]
    assert with_flags(arguments, {"--bs": 4, "--gas": 3, "--total": 12}) == expected


def test_trial_on_a_machine_that_has_slowed_down_does_not_lose_for_that(cluster):
    fast, slow = (cluster.trial(c, False, 200 * GIB) for c in candidates_of(cluster.survey, {})[:2])
    steps = [1.5 * seconds for seconds in fast.timing.steps]
    delayed = replace(fast, findings=replace(fast.findings, timing=replace(fast.timing, steps=steps, paces=[1.8])))
    assert delayed.step_seconds > slow.step_seconds
    assert replace(delayed, common_pace=1.0).step_seconds == pytest.approx(fast.step_seconds, rel=0.02)


def test_record_of_format_1_still_opens_and_a_newer_or_damaged_one_is_refused(tmp_path):
    record = Files(Path(__file__).parent / "fixtures/format1.json").unfinished("a digest")
    winner = Search(record.trials, {}, 760 * 2**20).winner
    assert str(winner.candidate) == "stage 3, no shared memory, micro-batch 8 x 1"
    for text, says in (('{"format": 2}', "from a newer zerofit"), ('{"format": 1, "tri', "not a record of trials")):
        (tmp_path / "best.trials.json").write_text(text)
        with pytest.raises(ZerofitError, match=says):
            Files(tmp_path / "best.json").unfinished("a digest")


@pytest.mark.slow
def test_time_that_the_script_spends_elsewhere_is_not_blamed_on_a_rate():
    class SlowLoader(Cluster):
        def seconds(self, candidate):
            step, update = super().seconds(candidate)
            return step + 20, update

    search = (cluster := SlowLoader()).search(140 * GIB)
    errors = [abs(search.time.seconds(c).mean / cluster.seconds(c)[0] - 1) for c in search.candidates]
    assert statistics.median(errors) < 0.1 and search.cost(search.winner) <= search.cost(search.trials[0])
