"""Two jobs in one directory. One's whole save is run between any two of the other's disk calls, with no locks."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from functools import partial
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from tests.support.file_systems import FILE_SYSTEMS, at_disk_call, before_disk_calls
from tests.support.parity import assert_same_bits, train_engine
from tests.support.ranks import after_task
from tests.support.saved_runs import SMALL, collect_warnings, refusal, shards, started, state_of, trained
from zerofit import CheckpointError
from zerofit.checkpoint.format import manifest
from zerofit.checkpoint.io import claims, publishing, staged_files
from zerofit.checkpoint.io.reader import Reader
from zerofit.checkpoint.loading import Load
from zerofit.cli.main import main

TINY = SMALL.but(model=lambda: torch.nn.Linear(7, 1), steps=1)


def two_jobs(rank):
    """After one step and after two."""
    return trained(rank, TINY), trained(rank, TINY.but(steps=2))


def step_in(probe, folder, tag=None):
    assert probe.load_checkpoint(folder, tag)[0]
    return probe.global_steps


def interleavings(tmp_path, prepare, first, second):
    """Gives a folder for each disk call of `first(folder)`, before which `second(folder)` ran."""
    for index in itertools.count():
        prepare(folder := tmp_path / str(index))
        with FILE_SYSTEMS["gcsfuse"](), at_disk_call(index, partial(second, folder), calls := []):
            first(folder)
        if index >= len(calls):
            return
        yield folder


def test_two_saves_of_one_tag_leave_one_of_them_whole(one, tmp_path):
    def run(rank):
        (a, b), probe, winners = two_jobs(rank), started(rank, TINY), set()
        save_a, save_b = (partial(job.save_checkpoint, tag="last") for job in (a, b))
        for folder in interleavings(tmp_path, save_a, save_a, save_b):
            winners.add(step := step_in(probe, folder))
            assert_same_bits(state_of(probe), state_of((a, b)[step - 1]))
            save_a(folder)
            assert len(list((folder / "last").iterdir())) == 2
        return winners

    assert one.run(run) == [{1, 2}]


@pytest.mark.parametrize("theirs", ["step7", "step1"], ids=["another tag", "the tag that is being pruned"])
def test_keep_last_spares_what_another_job_has_published(one, tmp_path, theirs):
    def run(rank):
        (a, b), probe = two_jobs(rank), started(rank, TINY)

        def save(job, tag):
            return partial(job.save_checkpoint, tag=tag, keep_last=1)

        # In one thread, the job that prunes cannot go on while the other waits for it.
        after_task(mock.patch.object(publishing, "_REMOVAL_SECONDS", 0))
        checked = 0
        for folder in interleavings(tmp_path, save(a, "step1"), save(a, "step2"), partial(unless_removing, b, theirs)):
            if (folder / "tried").exists():
                assert (step_in(probe, folder, "step2"), step_in(probe, folder, theirs)) == (1, 2)
                assert step_in(probe, folder) in (1, 2)
                checked += 1
        return checked

    assert one.run(run)[0] > 10


def unless_removing(job, tag, folder):
    if not list((folder / tag).glob(".zerofit-removing-*")):
        job.save_checkpoint(folder, tag, keep_last=1)
        (folder / "tried").touch()


def test_a_save_waits_while_another_job_unlinks_the_old_manifest(one, tmp_path):
    def run(rank):
        a, b = two_jobs(rank)
        a.save_checkpoint(tmp_path, "step1")
        shards(tmp_path / "step1")[0].unlink()
        claim = claims.Claim(tmp_path / "step1", "removing", 1)

        def finish_removing(_seconds):
            (tmp_path / "step1/manifest.json").unlink()
            claim.release()

        with mock.patch.object(time, "sleep", finish_removing):
            b.save_checkpoint(tmp_path, "step1")
        return claim.path.exists(), step_in(a, tmp_path)

    assert one.run(run) == [(False, 2)]


def test_keep_last_counts_an_earlier_jobs_checkpoints_and_its_own_but_not_a_neighbours(one, tmp_path):
    def run(rank):
        for step in (1, 2):
            started(rank, TINY).save_checkpoint(tmp_path, f"step{step}")
        a, b = two_jobs(rank)
        for job, step in ((a, 3), (b, 100), (a, 4), (a, 5)):
            job.save_checkpoint(tmp_path, f"step{step}", keep_last=2)

    one.run(run)
    assert {path.name for path in tmp_path.iterdir()} == {"step4", "step5", "step100", "latest"}


def test_replacing_another_engines_checkpoint_is_pointed_out(one, tmp_path):
    def run(rank):
        (a, b), warnings = two_jobs(rank), collect_warnings()
        for job in (a, a, b):
            job.save_checkpoint(tmp_path, "last")
        return warnings

    [[warning]] = one.run(run)
    assert "another job or engine" in warning and str(tmp_path / "last") in warning


def killed_save(engine, folder, copy, **owner):
    """`copy` becomes what a kill leaves just before the manifest is published, with these changes to its claim."""
    with before_disk_calls(lambda name: name == "replace" and not copy.exists() and shutil.copytree(folder, copy)):
        engine.save_checkpoint(folder, "killed")
    [claim] = copy.glob("killed/.zerofit-saving-*")
    claim.write_text(json.dumps(json.loads(claim.read_text()) | owner))


def make_old(folder):
    for path in (folder, *folder.iterdir()):
        os.utime(path, (0, time.time() - 2 * claims.SILENT_SECONDS))


def test_a_first_save_that_was_killed_is_no_checkpoint(one, tmp_path):
    def run(rank):
        killed_save(engine := trained(rank, TINY), tmp_path / "run", left := tmp_path / "left", processes=["far"])
        assert engine.load_checkpoint(left) == engine.load_checkpoint(left, "killed") == (None, None)
        return started(rank, TINY.but(config={"checkpoint": {"dir": str(left)}})).global_steps

    assert one.run(run) == [0]


@pytest.mark.parametrize(
    ("owner", "is_removed"),
    [("dead", True), ("alive", False), ("on another host", False), ("on another host, long silent", True)],
)
def test_an_unfinished_save_is_removed_only_when_its_job_is_gone(one, tmp_path, owner, is_removed):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        changes = {"pid": os.getpid() if owner == "alive" else ended.pid}
    if "another host" in owner:
        changes["processes"] = ["far"]

    def run(rank):
        killed_save(engine := trained(rank, TINY), tmp_path / "run", left := tmp_path / "left", **changes)
        if "silent" in owner:
            make_old(left / "killed")
        engine.save_checkpoint(left, "next", keep_last=1)

    one.run(run)
    assert len(shards(tmp_path / "left/killed")) == (not is_removed) == (tmp_path / "left/killed").exists()


def test_an_earlier_releases_staging_folder_is_removed_only_when_it_is_old(one, tmp_path):
    for name in "12":
        (tmp_path / f".zerofit-staging-{name}").mkdir()
    make_old(tmp_path / ".zerofit-staging-1")
    one.run(lambda rank: started(rank, TINY).save_checkpoint(tmp_path))
    assert [path.name for path in tmp_path.glob(".*")] == [".zerofit-staging-2"]


def test_a_save_that_was_taken_for_dead_does_not_publish(one, tmp_path):
    def run(rank):
        a, b = two_jobs(rank)
        a.save_checkpoint(tmp_path, "last")
        text = manifest.Manifest.text

        def stall(self):
            if self.tag == "last":
                with mock.patch.object(claims, "is_abandoned", lambda claim, _: claim.parent.name == "last"):
                    a.save_checkpoint(tmp_path, "other")
            return text(self)

        with mock.patch.object(manifest.Manifest, "text", stall):
            return refusal(b.save_checkpoint, tmp_path, "last"), step_in(a, tmp_path, "last")

    [(error, step)] = one.run(run)
    assert "were removed" in error and step == 1


def saving_before(owner, method, save):
    """`save()` runs before the first call of that method."""
    original, waiting = getattr(owner, method), [save]

    def call(*arguments):
        if waiting:
            waiting.pop()()
        return original(*arguments)

    return mock.patch.object(owner, method, call)


def put_over(newer, folder):
    """What another job's save does to the folder, here without the ranks."""
    old = list(folder.glob("*/shard-*"))
    shutil.copytree(newer, folder, dirs_exist_ok=True)
    for path in old:
        path.unlink()


@pytest.mark.parametrize("tag", [None, "last"], ids=["pruned", "replaced"])
@pytest.mark.parametrize(("moment", "step"), [("checking", 2), ("reading", 1)])
def test_a_load_gets_a_whole_checkpoint_while_another_job_saves(two, tmp_path, tag, moment, step):
    def run(rank):
        jobs, probe = two_jobs(rank), started(rank, TINY)
        for job, name in zip(jobs, ("run", "newer"), strict=True):
            job.save_checkpoint(tmp_path / name, tag)
        where = (Reader, "_verify_shard") if moment == "checking" else (Load, "apply")
        with saving_before(*where, lambda: rank and put_over(tmp_path / "newer", tmp_path / "run")):
            assert step_in(probe, tmp_path / "run") == step
        assert_same_bits(state_of(probe), state_of(jobs[step - 1]))

    two.run(run)


@pytest.mark.parametrize("action", ["verify", "export"])
def test_the_commands_read_a_whole_checkpoint_while_a_job_saves(one, tmp_path, action):
    def run(rank):
        for job, name in zip(two_jobs(rank), ("run", "newer"), strict=True):
            job.save_checkpoint(tmp_path / name, "last")
        return job.full_state_dict()

    [weights], output = one.run(run), [str(tmp_path / "out")] if action == "export" else []
    with saving_before(Reader, "_verify_shard", partial(put_over, tmp_path / "newer", tmp_path / "run")):
        assert main(["checkpoint", action, str(tmp_path / "run"), *output]) == 0
    if output:
        assert_same_bits(load_file(tmp_path / "out/model.safetensors"), weights)


def exported(folder):
    """As a loader of Hugging Face's layout finds it."""
    if not (index := folder / "model.safetensors.index.json").exists():
        return None
    return {name: load_file(folder / file)[name] for name, file in json.loads(index.read_text())["weight_map"].items()}


def is_one_of(state, expected):
    return any(all(torch.equal(state[name], weights[name]) for name in weights) for weights in expected)


def test_two_exports_into_one_folder_never_mix(one, tmp_path):
    def run(rank):
        after_task(mock.patch("zerofit.checkpoint.export.writer.LARGEST_FILE_BYTES", 4))
        after_task(mock.patch.object(staged_files, "_TURN_SECONDS", 0))
        (a, b), errors = two_jobs(rank), []
        expected = a.full_state_dict(), b.full_state_dict()

        def export_b(folder):
            try:
                b.export(folder)
            except CheckpointError as error:
                errors.append(str(error))

        for folder in interleavings(tmp_path, lambda _: None, a.export, export_b):
            assert is_one_of(exported(folder), expected) and not list(folder.glob(".*"))
        return errors

    [errors] = one.run(run)
    assert errors and all("Another export" in error for error in errors)


def test_a_killed_export_never_leaves_a_mix_of_two_models_and_the_next_cleans_up(one, tmp_path):
    def run(rank):
        after_task(mock.patch("zerofit.checkpoint.export.writer.LARGEST_FILE_BYTES", 4))
        a, b = two_jobs(rank)
        expected = a.full_state_dict(), b.full_state_dict()
        copies = [
            folder.with_suffix(".left")
            for folder in interleavings(tmp_path, a.export, b.export, lambda f: shutil.copytree(f, f"{f}.left"))
        ]
        for left in copies:
            assert (state := exported(left)) is None or is_one_of(state, expected)
            train_engine(b, TINY)
            b.export(left)
            assert is_one_of(exported(left), [b.full_state_dict()]) and not list(left.glob(".*"))
        return len(copies)

    assert one.run(run)[0] > 10
