"""Whatever goes wrong in a save, the last published checkpoint stays whole."""

import errno
import itertools
import os
import shutil
import threading
from unittest import mock

import pytest
import torch

from tests.support.file_systems import FILE_SYSTEMS, before_disk_calls, in_place_of_os
from tests.support.parity import assert_same_bits, train_engine
from tests.support.sampling import slow
from tests.support.saved_runs import SMALL, collect_warnings, refusal, shards, started, state_of, trained
from tests.zero.storage.test_offload import start_offloaded
from zerofit import CheckpointError

TINY = SMALL.but(model=lambda: torch.nn.Linear(7, 1), steps=1)


def filling_up_at(index, calls):
    def action(name):
        calls.append(name)
        if len(calls) - 1 == index:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_disk_calls(action)


def loaded_state(probe, folder):
    probe.load_checkpoint(folder)
    return state_of(probe)


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
@pytest.mark.parametrize("tag", [*slow(None), "again"], ids=["a new tag", "the same tag"])
def test_a_failure_at_every_write_sync_and_rename(two, tmp_path, tag, background):
    def run(rank):
        engine, probe, failed_in = trained(rank, TINY), started(rank, TINY, stage=1), set()

        def save():
            engine.save_checkpoint(tmp_path, tag, keep_last=1, background=background)
            engine.wait_for_checkpoint()

        save()
        for culprit in range(2):
            for index in itertools.count():
                states, calls = {engine.global_steps: state_of(engine)}, []
                train_engine(engine, TINY)
                states[engine.global_steps], error = state_of(engine), ""
                with filling_up_at(index if rank == culprit else None, calls):
                    try:
                        save()
                    except CheckpointError as raised:
                        error = str(raised)
                reports = [None, None]
                torch.distributed.all_gather_object(reports, (calls, error))
                assert reports[0][1] == reports[1][1], "the error reaches every rank"
                assert_same_bits(loaded_state(probe, tmp_path), states[probe.global_steps])
                assert error or probe.global_steps == engine.global_steps
                if index >= len(reports[culprit][0]):
                    break
                if error:
                    assert "No space left" in error
                    failed_in.add(reports[culprit][0][index])
                save()
                assert_same_bits(loaded_state(probe, tmp_path), states[engine.global_steps])
        return failed_in

    assert two.run(run)[0] == {"pwrite", "fsync", "replace"} | (set() if tag else {"mkdir"})
    assert not list(tmp_path.glob(".*")) and len(list(tmp_path.glob("*/shard-*"))) == 2


@pytest.mark.parametrize("file_system", ["local", "Mountpoint"])
@pytest.mark.parametrize("tag", [None, "again"], ids=["a new tag", "the same tag"])
def test_a_kill_before_every_disk_call(one, tmp_path, tag, file_system):
    """A kill leaves what is on the disk at that moment, with no clean-up, and so does a copy of the folder."""

    def run(rank):
        engine, probe, copying = trained(rank, TINY), started(rank, TINY), threading.Lock()
        engine.save_checkpoint(folder := tmp_path / "run", tag)
        states, copies = {1: state_of(engine)}, []
        train_engine(engine, TINY)
        states[2] = state_of(engine)

        def copy(_):
            if copying.acquire(blocking=False):
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
                copying.release()

        with FILE_SYSTEMS[file_system](), before_disk_calls(copy):
            engine.save_checkpoint(folder, tag, keep_last=1)
        found = []
        for left in copies:
            assert_same_bits(loaded_state(probe, left), states[probe.global_steps])
            found.append(probe.global_steps)
            engine.save_checkpoint(left, tag, keep_last=1)
            assert_same_bits(loaded_state(probe, left), states[2])
            assert not list(left.rglob(".*")) and len(list(left.glob("*/shard-*"))) == 1
        return found

    [found] = one.run(run)
    assert found == sorted(found) and set(found) == {1, 2}


def test_all_is_synced_before_the_rename_that_publishes_it(one, tmp_path):
    def run(rank):
        engine, synced, real_sync, real_replace = trained(rank), [], os.fsync, os.replace

        def replace(source, target):
            needed = [source, *shards(source.parent)]
            assert {path.stat().st_ino for path in (*needed, source.parent, tmp_path)} <= set(synced)
            real_replace(source, target)
            synced.append(target.name)

        def fsync(descriptor):
            real_sync(descriptor)
            synced.append(os.fstat(descriptor).st_ino)

        with in_place_of_os(replace=replace, fsync=fsync):
            engine.save_checkpoint(tmp_path, "tag")
        for path in (tmp_path / "tag/manifest.json", tmp_path / "latest"):
            assert synced[synced.index(path.name) + 1] == path.parent.stat().st_ino

    one.run(run)


@pytest.mark.parametrize("tag", ["new", "old"])
def test_a_rename_that_took_effect_but_reported_an_error_keeps_its_shards(two, tmp_path, tag):
    def run(rank):
        engine, real_replace = trained(rank, TINY), os.replace
        engine.save_checkpoint(tmp_path, "old")
        train_engine(engine, TINY)

        def replace(source, target):
            real_replace(source, target)
            raise OSError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))

        with in_place_of_os(replace=replace):
            assert "timed out" in refusal(engine.save_checkpoint, tmp_path, tag)
        assert_same_bits(loaded_state(started(rank, TINY), tmp_path / tag), state_of(engine))

    two.run(run)


def test_a_manifest_whose_copy_was_cut_short_is_read_from_the_staged_one(one, tmp_path):
    def run(rank):
        (engine := trained(rank, TINY)).save_checkpoint(tmp_path, "tag")
        train_engine(engine, TINY)

        def cut_short(source, copy):
            copy.write(source.read(100))
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        with FILE_SYSTEMS["Mountpoint"](), mock.patch("shutil.copyfileobj", cut_short):
            assert "Input/output error" in refusal(engine.save_checkpoint, tmp_path, "tag")
        assert_same_bits(loaded_state(started(rank, TINY), tmp_path), state_of(engine))

    one.run(run)


@pytest.mark.parametrize("placement", [(3, "none", "none"), (2, "cpu", "none"), (3, "nvme", "nvme")], ids=str)
def test_a_save_in_the_background_holds_the_state_at_its_call(two, tmp_path, placement):
    def run(rank):
        train_engine(engine := start_offloaded(SMALL, *placement, tmp_path, rank), SMALL)
        state, go_on = state_of(engine), threading.Event()
        with before_disk_calls(lambda _: threading.current_thread() is threading.main_thread() or go_on.wait(60)):
            engine.save_checkpoint(tmp_path / "run", background=True)
            train_engine(engine, SMALL)
            assert not (tmp_path / "run/latest").exists()
            torch.distributed.barrier()
            go_on.set()
            engine.destroy()
        assert_same_bits(loaded_state(started(rank), tmp_path / "run"), state)

    two.run(run)


def test_each_rank_writes_only_its_share(three, tmp_path):
    case = SMALL.but(model=lambda: torch.nn.Linear(7, 30000))
    three.run(lambda rank: trained(rank, case, stage=0).save_checkpoint(tmp_path, "tag"))
    third = 8 * 30000 * 12 / 3
    assert all(0.99 * third < path.stat().st_size < 1.03 * third for path in shards(tmp_path / "tag"))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        *(({"tag": tag}, "cannot be a tag") for tag in ("../out", "/out", "a/b", "", ".", "..", "latest", "a\nb")),
        ({"tag": "notes"}, "notes exists and is not zerofit's"),
        ({"keep_last": 0}, "keep_last is 0"),
        ({"client_state": {"hooks": [print]}}, "client_state['hooks'][0] is a builtin"),
    ],
    ids=repr,
)
def test_bad_arguments_are_refused_and_nothing_is_written(two, tmp_path, arguments, expected):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/notes").write_text("mine")
    errors = two.run(lambda rank: refusal(started(rank, TINY).save_checkpoint, tmp_path / "run", **arguments))
    assert all(expected in error for error in errors)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["notes", "run"]


def test_ranks_that_pass_different_tags_are_told(two, tmp_path):
    errors = two.run(lambda rank: refusal(started(rank, TINY).save_checkpoint, tmp_path, f"tag{rank}"))
    assert all("different tags" in error and "tag1" in error for error in errors)


def test_pruning_removes_only_what_zerofit_wrote(two, tmp_path):
    (tmp_path / "global_step0").mkdir()
    (tmp_path / "global_step0/manifest.json").write_text('{"format": "another program\'s"}')

    def run(rank):
        engine = trained(rank, TINY)
        engine.save_checkpoint(tmp_path, "best")
        for _ in range(11):
            train_engine(engine, TINY)
            engine.save_checkpoint(tmp_path, keep_last=2)
            if engine.global_steps == 3 and not rank:
                (tmp_path / "global_step3/notes.txt").write_text("mine")

    two.run(run)
    kept = {"best", "global_step0", "global_step3", "global_step11", "global_step12", "latest"}
    assert {path.name for path in tmp_path.iterdir()} == kept
    assert [path.name for path in (tmp_path / "global_step3").iterdir()] == ["notes.txt"]


def test_the_checkpoint_that_latest_names_is_never_pruned(one, tmp_path):
    def run(rank):
        engine = started(rank, TINY)
        for number in range(3):
            engine.save_checkpoint(tmp_path, number, save_latest=not number, keep_last=1)
        return engine.load_checkpoint(tmp_path)[0]

    assert one.run(run) == [str(tmp_path / "0")]
    assert {path.name for path in tmp_path.iterdir()} == {"0", "2", "latest"}


def test_keep_last_spares_a_linked_checkpoint_and_does_not_count_one_without_a_manifest(one, tmp_path):
    def run(rank):
        engine = started(rank, TINY)
        for number in range(4):
            engine.save_checkpoint(tmp_path, number)
        (tmp_path / "best").symlink_to("0")
        (tmp_path / "3/manifest.json").unlink()
        engine.save_checkpoint(tmp_path, 4, keep_last=2)

    one.run(run)
    assert {path.parent.name for path in tmp_path.glob("[0-9]/manifest.json")} == {"0", "2", "4"}


def test_a_save_that_leaves_out_loaded_state_that_was_not_attached_yet_says_so(one, tmp_path):
    def run(rank):
        (first := started(rank, TINY)).add_companion("average")
        first.save_checkpoint(tmp_path)
        (second := started(rank, TINY)).load_checkpoint(tmp_path)
        warnings = collect_warnings()
        second.save_checkpoint(tmp_path)
        return warnings

    [[warning]] = one.run(run)
    assert "average, which this save leaves out" in warning


def test_hosts_with_no_common_file_system(two, one, tmp_path):
    def on_own_disk(rank):
        engine, resumed = trained(rank), started(rank)
        engine.save_checkpoint(tmp_path / f"host{rank}")
        assert_same_bits(loaded_state(resumed, tmp_path / f"host{rank}"), state_of(engine))
        return state_of(engine)

    saved = two.run(on_own_disk)[0]
    [elsewhere] = shards(tmp_path / "host1/global_step2")
    [error] = one.run(lambda rank: refusal(started(rank).load_checkpoint, tmp_path / "host0"))
    assert f"{elsewhere.name} is missing" in error and "another host" in error
    shutil.copy(elsewhere, tmp_path / "host0/global_step2")
    assert_same_bits(one.run(lambda rank: loaded_state(started(rank), tmp_path / "host0")), [saved])
