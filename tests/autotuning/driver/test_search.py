"""The search on simulated GPUs, whose truth differs from what the profile measures."""

import json
import random
import statistics
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from zerofit import ConfigError, ZerofitError
from zerofit.autotuning.activations import Activations, Peak
from zerofit.autotuning.candidates import MeshSizes
from zerofit.autotuning.choices import Choices, read_fixes
from zerofit.autotuning.driver.launching import with_flags
from zerofit.autotuning.driver.record import Files
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.findings import Calibration, Findings, Pass, Rates, Survey, Timing, Variant
from zerofit.autotuning.report.conclusion import best_settings, caveats, why_nothing_won
from zerofit.autotuning.report.page import report
from zerofit.autotuning.settings import candidate_in, with_mesh, with_sharding
from zerofit.autotuning.space import Space
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.trial import Trial
from zerofit.autotuning.worker.footprints import footprint_of
from zerofit.autotuning.worker.shardings import shardings_of
from zerofit.config import load_config
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.kinds import Reach

NARROW = ["unsharded_units", "compile", "offload_activations"]
GIB, BLOCKS, RANKS = 2**30, 16, 8
BASE = {"train_batch_size": 128, "train_micro_batch_size_per_gpu": 4, "bf16": {"enabled": True}}
MEASURED = {"collectives": 3e-5, "gather": 2e-11, "reduce": 2e-11, "host": 5e-11, "disk": 4e-10, "copy": 6e-13}
MEASURED |= {"update": 6e-13, "rebinds": 6e-5}
TRUE = {
    move: rate * factor
    for (move, rate), factor in zip(MEASURED.items(), (2, 1.3, 1.3, 1.2, 0.8, 1.5, 2, 1), strict=True)
}


def survey_of(settings, per_host=RANKS, meshes=(MeshSizes(),)):  # noqa: B008
    with torch.device("meta"):
        model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(16384, 16384) for _ in range(BLOCKS))})
    reaches = {torch.optim.AdamW(model.parameters()): Reach.ELEMENT}
    config, sizing = load_config(settings), Sizing(model, reaches, RANKS, ranks_per_host=per_host)
    candidate, room, footprints = candidate_in(config, RANKS), 1000 * GIB, []
    for mesh in meshes:
        blueprint = Blueprint.of(sizing, load_config(with_mesh(config, mesh)))
        for each in shardings_of(Choices(candidate, config.autotuning, {}), blueprint, mesh, streams=True):
            sharded = load_config(with_sharding(config, each, "/swap"))
            footprints.append((each, footprint_of([(blueprint.sizing, blueprint.plan)], sharded)))
    memory = 80 * GIB, room, room, GIB, GIB
    return Survey(settings, "config", candidate, "cuda", RANKS, BLOCKS, "/swap", *memory, footprints, ["none"])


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

    def one_pass(self, sharding, size, recomputation, speed=1):
        compute, footprint = (0.06 + 0.1 * size) * (1 + 0.3 * recomputation) * speed, self.footprints[sharding]
        return compute + self.moving(footprint, footprint.per_pass, compute)

    def seconds(self, candidate):
        footprint = self.footprints[candidate.sharding]
        update = self.moving(footprint, footprint.update, 0)
        passes = candidate.accumulation * self.one_pass(
            candidate.sharding, candidate.micro_batch, candidate.recomputation, 0.9 if candidate.compile else 1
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
            self.add_to_profile(findings)
        return Trial(candidate, profiles, "ok", "", "", 9, self.peak(candidate), findings)

    def add_to_profile(self, findings):
        pass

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
        80 * GIB, ["stage=0,1,2", "micro_batch", "compile"]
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
    assert {candidate.samples * RANKS for candidate in Space(cluster.survey, {})} == {128}
    ranged = survey_of(BASE | {"autotuning": {"min_train_batch_size": 50, "max_train_batch_size": 320}})
    assert {candidate.samples * RANKS for candidate in Space(ranged, {})} == {64, 128, 256, 320}


def test_candidates_and_fixes_narrow_the_space():
    section = {
        "candidates": {"zero_optimization.stage": [2, 3], "recomputation": 0.5},
        "max_train_micro_batch_size_per_gpu": 4,
    }
    survey = survey_of(BASE | {"autotuning": section})
    found = Space(
        survey, read_fixes(["offload_optimizer", "offload-param=none", "zero_optimization.prefetch_units", *NARROW])
    )
    assert sorted((c.sharding.stage, c.micro_batch, c.recomputation) for c in found) == [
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
        Space(cluster.survey, read_fixes(fixes))


def test_mapped_flags_are_set_in_place_or_added():
    arguments = ["--bs", "8", "--gas=2", "--bsx", "1", "--", "file"]
    expected = ["--bs", "4", "--gas=3", "--bsx", "1", "--total", "12", "--", "file"]
    assert with_flags(arguments, {"--bs": 4, "--gas": 3, "--total": 12}) == expected
    assert (
        with_flags(["--switch", "--lora", "--last"], {"--switch": 0, "--last": 1})
        == "--switch 0 --lora --last 1".split()
    )


def test_trial_on_a_machine_that_has_slowed_down_does_not_lose_for_that(cluster):
    fast, slow = (cluster.trial(c, False, 200 * GIB) for c in list(Space(cluster.survey, {}))[:2])
    steps = [1.5 * seconds for seconds in fast.timing.steps]
    delayed = replace(fast, findings=replace(fast.findings, timing=replace(fast.timing, steps=steps, paces=[1.8])))
    assert delayed.step_seconds > slow.step_seconds
    assert replace(delayed, common_pace=1.0).step_seconds == pytest.approx(fast.step_seconds, rel=0.02)


def test_record_of_format_1_still_opens_and_a_newer_or_damaged_one_is_refused(tmp_path):
    record = Files(Path(__file__).parent / "fixtures/format1.json").unfinished("a digest")
    winner = Search(record.trials, {}, 760 * 2**20).winner
    assert str(winner.candidate) == "stage 3, no shared memory, micro-batch 8 x 1"
    for text, says in (('{"format": 3}', "from a newer zerofit"), ('{"format": 1, "tri', "not a record of trials")):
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


def measured(cluster, candidate, seconds):
    trial = cluster.trial(candidate, False, 200 * GIB)
    return replace(trial, findings=replace(trial.findings, timing=replace(trial.timing, steps=[seconds])))


@pytest.mark.parametrize(("ratio", "wins"), [(0.98, False), (0.8, True)])
@pytest.mark.parametrize("change", [{"offload_activations": "nvme"}, {"compile": True}])
def test_within_the_noise_the_simpler_config_wins(change, ratio, wins):
    cluster = Cluster(BASE | {"activation_checkpointing": {"enabled": True}})
    base = cluster.trial(cluster.survey.candidate, True, 200 * GIB)
    other = measured(cluster, replace(base.candidate, **change), (1 - (1 - ratio) * 0.9) * base.step_seconds)
    search = Search([base, other], read_fixes(["offload_activations=none,nvme"]), 200 * GIB)
    assert search.winner is (other if wins else base)
    assert wins or search.why_it_lost(other.candidate).endswith("the winner, which is simpler")


@pytest.mark.parametrize(
    ("device", "offloaded_mib", "allowed", "is_worth_a_trial"),
    [
        ("cuda", 1, "none,nvme", True),
        ("cuda", 0, "none,nvme", False),
        ("cpu", 64, "none,nvme", True),
        ("cpu", 1, "none,nvme", False),  # the disk's buffers are larger
        ("cpu", 1, "nvme", True),
    ],
)
def test_activations_are_offloaded_only_to_save_memory(device, offloaded_mib, allowed, is_worth_a_trial):
    cluster = Cluster(BASE | {"activation_checkpointing": {"enabled": True}})
    cluster.survey = replace(cluster.survey, device=device)
    base = cluster.trial(cluster.survey.candidate, True, 200 * GIB)
    peaks = [[Peak(0, GIB, offloaded=offloaded_mib * 2**20)]] * (BLOCKS + 1)
    base.findings.calibration = Calibration(Activations(peaks, peaks), GIB, cluster.rates)
    search = Search([base], read_fixes([f"offload_activations={allowed}"]), 200 * GIB)
    obstacle = search.obstacles.against(replace(base.candidate, offload_activations="nvme"))
    assert obstacle == (None if is_worth_a_trial else "predicted to save no memory by offloading its activations")


def test_config_that_a_long_run_would_take_past_the_limit_does_not_win(cluster):
    fixes = ["stage", "micro_batch", "recomputation", "offload_optimizer", "offload_param", *NARROW]
    search = cluster.search(cluster.peak(cluster.survey.candidate) + 2**20, fixes)
    assert search.trials[0].result == "ok" and search.winner is None
    assert "with a margin for a long run" in why_nothing_won(search)


@pytest.mark.parametrize(("deviations", "is_tried"), [(1.8, True), (3, False)])
def test_a_much_faster_config_gets_a_trial_unless_it_is_sure_not_to_fit(deviations, is_tried):
    cluster = Cluster(BASE | {"activation_checkpointing": {"enabled": True}})
    trials = [cluster.trial(cluster.survey.candidate, True, 200 * GIB)]
    fixes = read_fixes(["stage", "micro_batch", "recomputation=0,1", "offload_optimizer", "offload_param", *NARROW])
    faster, roomy = replace(trials[0].candidate, recomputation=0), Search(trials, fixes, 200 * GIB)
    mean, deviation = roomy.memory.peak(faster)
    search = Search(trials, fixes, int(roomy.obstacles.with_margin(faster, mean - deviations * deviation)))
    assert search.winner is trials[0] and search.next() == (faster if is_tried else None)


def test_near_twin_of_a_trial_that_ran_out_is_not_tried(cluster):
    profile = cluster.trial(cluster.survey.candidate, True, 200 * GIB)
    eager = replace(profile.candidate, micro_batch=8, accumulation=2)
    compiled = replace(eager, compile=True)  # a few MiB more
    ran_out = Trial(compiled, False, "out of memory", "CUDA out of memory.", "", 9, 0, Findings(cluster.survey))
    search = Search([profile, ran_out], {}, 200 * GIB)
    assert search.memory.peak(eager).mean < search.memory.peak(compiled).mean
    assert "which ran out" in search.obstacles.against(eager)


def test_a_setting_that_fails_is_not_tried_again_beside_other_new_ones():
    search = Cluster(fails=lambda candidate: candidate.compile).search(140 * GIB)
    assert sum(trial.candidate.compile for trial in search.trials) == 1 and not search.winner.candidate.compile


def test_a_setting_is_cleared_when_the_same_failure_comes_without_it():
    search = Cluster(fails=lambda candidate: candidate.sharding.stage == 1).search(
        140 * GIB, ["stage=0,1,2", "micro_batch"]
    )
    assert [trial.candidate.compile for trial in search.trials if trial.failed] == [True, False]
    assert search.winner.candidate.compile


class SlowLink(TwoHosts):
    """The state outgrows a host, so that only a pipeline keeps it off the link."""

    mesh = MeshSizes(pipeline_stages=2)

    def __init__(self, uses_train_batch):
        super().__init__()
        self.survey = survey_of(BASE, per_host=RANKS // 2, meshes=(MeshSizes(), self.mesh))
        self.footprints, self.uses_train_batch = dict(self.survey.footprints), uses_train_batch

    def one_pass(self, sharding, size, recomputation, speed=1):
        return super().one_pass(sharding, size, recomputation, speed / sharding.mesh.pipeline_stages)

    def add_to_profile(self, findings):
        activations = findings.calibration.activations
        findings.uses_loader, findings.uses_train_batch = True, self.uses_train_batch
        findings.variants = [
            Variant(mesh, "none", activations, 3, 1, 0, 0, 1 / mesh.pipeline_stages)
            for mesh in (MeshSizes(), self.mesh)
        ]


@pytest.mark.parametrize("uses_train_batch", [True, False])
def test_a_pipeline_wins_behind_a_slow_link_if_the_script_allows_one(uses_train_batch):
    search = SlowLink(uses_train_batch).search(22 * GIB, ["offload_optimizer", "offload_param", *NARROW])
    config = load_config(best_settings(search))
    assert config.pipeline.stages == 1 + uses_train_batch and config.batch_sizes(RANKS).total == 128
    assert len(search.trials) <= search.most_launches == (8 if uses_train_batch else 6)
    assert any("does not train with engine.train_batch()" in line for line in caveats(search)) != uses_train_batch


def test_record_of_format_1_gets_the_bases_values_for_what_was_not_searched_then(tmp_path):
    saved = json.loads((Path(__file__).parent / "fixtures/format1.trials.json").read_text())
    more = {"tensor_parallel": {"size": 2}, "tiling": {"loss": True}, "compile": True}
    saved["trials"][0]["findings"]["survey"]["settings"] |= more
    (tmp_path / "best.trials.json").write_text(json.dumps(saved))
    best = best_settings(Search(Files(tmp_path / "best.json").unfinished("a digest").trials, {}, 760 * 2**20))
    assert {key: best[key] for key in more} == more and load_config(best).batch_sizes(4).total == 16
