"""The config's `checkpoint` section, with no code in the script."""

import itertools
import os
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

from tests.support.models import Block, Stack
from tests.support.parity import assert_same_bits, train_engine
from tests.support.ranks import after_task, start
from tests.support.sampling import slow
from tests.support.saved_runs import SCHEDULE, SMALL, collect_warnings, flip_byte, refusal, shards, started, state_of
from zerofit.cli.main import main


def saving_to(folder, **section):
    return SMALL.but(config=SCHEDULE | {"checkpoint": {"dir": str(folder), **section}})


def tags(folder):
    return sorted(path.name for path in folder.glob("global_step*"))


class NoisyStream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (sample + torch.rand(7, device="cpu") for sample in self.samples)


def script(rank, steps, section, wrap=list):
    """Like many, it draws its data after `initialize`, peeks at it, and reads it inside the training loop too."""
    torch.manual_seed(rank)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}}
    engine = start(Stack(block=lambda: nn.Sequential(Block(), nn.Dropout()), depth=2), config | {"checkpoint": section})
    loader, first = engine.dataloader(wrap(torch.randn(12, 7, device="cpu"))), engine.global_steps
    assert next(iter(loader), None) is not None or wrap is NoisyStream  # whose end shows only when it is read
    while True:
        for x in loader:
            if engine.global_steps == 7:
                x = x + sum(itertools.islice(loader, 2)) + sum(loader)
            engine.backward(engine(x).square().mean())
            engine.step()
            if engine.global_steps == steps:
                return first, state_of(engine)


@pytest.mark.parametrize(("background", "wrap"), [(False, list), (True, list), (False, NoisyStream)])
def test_a_script_that_is_run_again_goes_on_to_the_same_bits(two, tmp_path, background, wrap):
    section = {"dir": str(tmp_path), "every_steps": 2, "auto_resume": True, "keep_last": 2, "background": background}
    starts, states = zip(
        *(two.run(partial(script, steps=n, section=section, wrap=wrap))[0] for n in (3, 5, 7, 10)), strict=True
    )
    assert starts == (0, 2, 4, 6) and tags(tmp_path) == ["global_step10", "global_step8"]
    assert_same_bits(states[-1], two.run(lambda rank: script(rank, 10, {}, wrap))[0][1])


def test_a_damaged_newest_checkpoint_is_passed_over_loudly_but_never_the_last(two, tmp_path):
    case = saving_to(tmp_path, every_steps=1, auto_resume=True)
    two.run(lambda rank: train_engine(started(rank, case), case))
    flip_byte(damaged := shards(tmp_path / "global_step2")[1], -1)

    def resume(rank):
        warnings, engine = collect_warnings(), started(rank, case)
        return engine.global_steps, warnings, refusal(engine.load_checkpoint, tmp_path)

    step, warnings, explicit = two.run(resume)[0]
    assert step == 1 and "DAMAGED" in warnings[0] and str(damaged) in warnings[0] and str(damaged) in explicit
    shards(tmp_path / "global_step1")[0].unlink()
    assert all("is sound" in error for error in two.run(lambda rank: refusal(started, rank, case)))


def test_a_new_run_does_not_bury_an_old_one_but_a_restarted_job_resumes(one, tmp_path):
    case = saving_to(tmp_path, every_steps=1)

    def attempt(rank, run, restarts):
        after_task(mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID=run, TORCHELASTIC_RESTART_COUNT=str(restarts)))
        train_engine(engine := started(rank, case), case)
        return engine.global_steps

    assert [one.run(partial(attempt, run="old", restarts=restarts)) for restarts in (0, 1)] == [[2], [4]]
    for restarts in (0, 1):
        assert '"auto_resume": true' in one.run(partial(refusal, attempt, run="new", restarts=restarts))[0]


@pytest.mark.parametrize("failed", [0, 1])
def test_all_ranks_resume_if_only_one_node_has_counted_the_restart(two, tmp_path, failed):
    case = saving_to(tmp_path, every_steps=1)

    def attempt(rank, restarted):
        count = str(int(rank == restarted))
        after_task(mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="run", TORCHELASTIC_RESTART_COUNT=count))
        train_engine(engine := started(rank, case), case)
        return engine.global_steps

    assert [two.run(partial(attempt, restarted=rank)) for rank in (None, failed)] == [[2, 2], [4, 4]]


def test_a_second_engine_or_a_warm_start_cannot_spoil_the_run(one, tmp_path):
    case = saving_to(tmp_path / "run", every_steps=1, auto_resume=True)

    def first_run(rank):
        started(rank).save_checkpoint(tmp_path / "base")
        (engine := started(rank, case)).load_checkpoint(tmp_path / "base", load_module_only=True)
        train_engine(engine, case)
        return refusal(started, rank, case)

    assert "Another engine" in one.run(first_run)[0]
    assert "global_steps == 0" in one.run(lambda r: refusal(started(r, case).load_checkpoint, tmp_path / "base"))[0]


def test_a_folder_that_cannot_be_written_is_refused_before_training(two, tmp_path):
    (tmp_path / "file").touch()
    errors = two.run(lambda rank: refusal(started, rank, saving_to(tmp_path / "file/run")))
    assert all("checkpoint.dir" in error and "file/run" in error for error in errors)


def test_a_signal_on_one_rank_saves_at_the_next_boundary_on_all(two, tmp_path):
    def run(rank):
        heard, case = [], saving_to(tmp_path).but(accumulation=2, steps=1)
        earlier = signal.signal(signal.SIGUSR1, own_handler := lambda *_: heard.append(tags(tmp_path)))
        engine = started(rank, case)
        for number in (None, signal.SIGUSR1, None):
            if number and rank:
                signal.raise_signal(number)
            train_engine(engine, case)
        if rank:
            signal.raise_signal(signal.SIGTERM)
        with pytest.raises(SystemExit) as stopped:
            train_engine(engine, case)
        engine.destroy()
        assert signal.signal(signal.SIGUSR1, earlier) is own_handler
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        return heard, stopped.value.code

    assert two.run(run) == [([["global_step2"]], 143)] * 2
    assert tags(tmp_path) == ["global_step2", "global_step4"]


ENDLESS = """
import os, signal, sys, torch, zerofit
config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}, "checkpoint": {"dir": sys.argv[1]}}
engine = zerofit.initialize(torch.nn.Linear(3, 3), config)
for x in engine.dataloader(torch.ones(10**6, 3), batch_size=1, num_workers=1):
    engine.backward(engine(x).sum())
    engine.step()
    if engine.global_steps == 1:
        print("training", os.getpgrp())
"""


@pytest.fixture
def room_for_two(monkeypatch):
    """The launcher gives each rank a GPU of its own, or none."""
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.mark.parametrize("target", ["the launcher", *slow("a rank with its loader's workers")])
def test_sigterm_leaves_a_checkpoint(room_for_two, tmp_path, target):
    (tmp_path / "train.py").write_text(ENDLESS)
    command = [sys.executable, "-m", "zerofit", "launch", "-n", "2", tmp_path / "train.py", tmp_path / "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as launcher:
        group = int(launcher.stdout.readline().split()[-1])
        launcher.terminate() if target == "the launcher" else os.killpg(group, signal.SIGTERM)
        errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 143 and "on SIGTERM" in errors, errors
    assert main(["checkpoint", "verify", str(tmp_path / "run")]) == 0


@pytest.mark.slow
def test_a_save_in_the_background_outlasts_the_script_and_its_process_group(room_for_two, tmp_path, zerofit_command):
    (tmp_path / "train.py").write_text(
        "import os, sys, time, torch, zerofit\n"
        "engine, sync = zerofit.initialize(torch.nn.Linear(3, 3), {}), os.fsync\n"
        "os.fsync = lambda descriptor: (time.sleep(0.2), sync(descriptor))\n"
        "engine.save_checkpoint(sys.argv[1], background=True)\n"
        "torch.distributed.destroy_process_group()\n"
    )
    ran = zerofit_command("launch", "-n", 2, tmp_path / "train.py", tmp_path / "run")
    assert (ran.returncode, ran.stderr) == (0, "") and main(["checkpoint", "verify", str(tmp_path / "run")]) == 0
