"""A save in the background that failed is reported, and costs no later save."""

import errno
import signal
import subprocess
import sys
import threading
import traceback

import pytest
import torch

from tests.engine.checkpointing.test_automatic import room_for_two, saving_to, tags  # noqa: F401
from tests.support.file_systems import before_disk_calls, refuse
from tests.support.parity import train_engine
from tests.support.ranks import start
from tests.support.sampling import slow
from tests.support.saved_runs import refusal, started
from tests.training.kit import data, engine_for, fit
from zerofit import CheckpointError, RankError


def join_the_save():
    for thread in threading.enumerate():
        if thread.name == "zerofit checkpoint":
            thread.join()


def disk_full_in_the_background(rank):
    """On rank 1 only."""
    main = threading.main_thread()
    return before_disk_calls(lambda _: rank and threading.current_thread() is not main and refuse(errno.ENOSPC))


@pytest.mark.parametrize("then", ["every_steps", "save_checkpoint", "SIGUSR1", "SIGTERM"])
def test_the_next_save_is_made_and_then_the_error_is_raised(two, tmp_path, then):
    def run(rank):
        case = saving_to(tmp_path, background=True, every_steps=1 if then == "every_steps" else None).but(steps=1)
        engine = started(rank, case)
        with disk_full_in_the_background(rank):
            engine.save_checkpoint(tmp_path)
            join_the_save()
        if then.startswith("SIG") and rank:
            signal.raise_signal(signal.Signals[then])
        with pytest.raises((CheckpointError, SystemExit)) as raised:
            train_engine(engine, case)
            engine.save_checkpoint(tmp_path)
        engine.wait_for_checkpoint()
        return str(raised.value)

    for outcome in two.run(run):
        assert outcome == "143" if then == "SIGTERM" else "'global_step0' was not saved" in outcome
    assert tags(tmp_path) == ["global_step1"] and (tmp_path / "latest").read_text() == "global_step1"


def test_fit_raises_if_its_last_save_fails(two, tmp_path):
    def run(rank):
        engine = engine_for(checkpoint={"dir": str(tmp_path), "background": True})
        with disk_full_in_the_background(rank):
            return refusal(fit, engine, data(), steps=1)

    assert all("No space left" in error for error in two.run(run))


def test_a_save_that_stalled_past_the_deadline_does_not_doom_the_later_ones(two, tmp_path):
    def run(rank):
        engine = start(torch.nn.Linear(2, 2), {"checkpoint": {"background": True}})
        engine.save_checkpoint(tmp_path, "first")
        engine.wait_for_checkpoint()
        torch.distributed.barrier()
        engine._checkpoints.background._link.abort()  # as a rank does whose wait has timed out
        engine.save_checkpoint(tmp_path, "stalled")
        with pytest.raises(RankError):
            engine.wait_for_checkpoint()
        engine.save_checkpoint(tmp_path, "later")
        engine.wait_for_checkpoint()

    two.run(run)
    assert (tmp_path / "latest").read_text() == "later"


def test_a_wait_that_ctrl_c_cut_short_can_be_repeated(one, tmp_path):
    def run(rank):
        engine, main, go_on = started(rank), threading.main_thread(), threading.Event()

        def interrupt(_number, frame):
            if "wait_for_checkpoint" in (each.f_code.co_name for each, _ in traceback.walk_stack(frame)):
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        earlier = signal.signal(signal.SIGALRM, interrupt)
        with before_disk_calls(lambda _: threading.current_thread() is main or go_on.wait(60)):
            engine.save_checkpoint(tmp_path, background=True)
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
                engine.wait_for_checkpoint()
            signal.signal(signal.SIGALRM, earlier)
            go_on.set()
            engine.wait_for_checkpoint()
            return (tmp_path / "latest").exists()

    assert one.run(run) == [True]


LAST_SAVE_FAILS = """
import atexit, multiprocessing, os, resource, sys
atexit.register(print, "exit handlers ran")
import torch, zerofit

def train():
    engine = zerofit.initialize(torch.nn.Linear(128, 128), {"zero_optimization": {"stage": 3}})
    if engine.rank == torch.distributed.get_world_size() - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    engine.save_checkpoint(sys.argv[1], "final", background=True)
    if "destroy" in sys.argv[2]:
        engine.destroy()

if sys.argv[2] == "forked":
    (child := multiprocessing.get_context("fork").Process(target=train)).start()
    child.join()
    sys.exit(child.exitcode)
train()
"""


@pytest.mark.parametrize("ending", ["alone", *slow("forked", "launched", "launched, with destroy()")])
def test_a_script_whose_last_save_fails_exits_with_1(room_for_two, tmp_path, ending):  # noqa: F811
    (tmp_path / "train.py").write_text(LAST_SAVE_FAILS)
    launcher = ["-m", "zerofit", "launch", "-n", "2"] if "launched" in ending else []
    command = [sys.executable, *launcher, tmp_path / "train.py", tmp_path / "run", ending]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert ran.returncode == 1 and "'final' was not saved" in ran.stderr, ran.stderr
    assert "exit handlers ran" in ran.stdout and not list(tmp_path.glob("run/*"))
