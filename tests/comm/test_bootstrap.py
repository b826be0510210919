"""A process's place under srun. The variables are those that SLURM 22.05 sets."""

import os
import pty
import shlex
import subprocess
import sys
from datetime import timedelta
from unittest import mock

import pytest
import torch

from tests.support.ranks import after_task
from zerofit.comm import bootstrap
from zerofit.comm.bootstrap import RankInfo

PLACE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR")


def task(rank=3, tasks=5, local=1, **others):
    values = {"PROCID": rank, "STEP_NUM_TASKS": tasks, "LOCALID": local, "GTIDS": "2,3", "STEP_NUM_NODES": 3}
    values |= {"STEP_NODELIST": "n[1-3]", "JOB_ID": 7, "STEP_ID": 0} | others
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (task(), RankInfo(3, 5, 2)),
        (task(PTY_PORT=4000), RankInfo(3, 5, 2)),
        (task() | {"WORLD_SIZE": "8"}, RankInfo(3, 5, 2)),
        (task() | {"RANK": "9", "WORLD_SIZE": "20", "LOCAL_WORLD_SIZE": "4"}, RankInfo(9, 20, 4)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "4", "SLURM_LOCALID": "0"}, RankInfo()),
    ],
    ids=["a task", "beside a terminal", "half a place", "torchrun inside a task", "a batch script"],
)
def test_the_place_is_sruns_unless_a_launcher_inside_it_gives_one(variables, expected):
    with mock.patch.dict(os.environ, variables, clear=True):
        assert bootstrap.find_rank_info() == expected


@pytest.mark.parametrize(
    ("shell_flags", "has_terminal", "is_task"),
    [("-ic", True, False), ("-c", True, True), ("-c", False, True)],
    ids=["srun --pty bash", "srun --pty run.sh", "srun in that shell"],
)
def test_what_is_typed_into_sruns_shell_is_not_a_task(shell_flags, has_terminal, is_task):
    asking = shlex.join([sys.executable, "-c", "from zerofit.comm import slurm; print(slurm.is_task())"])
    command = ["bash", "--norc", shell_flags, f"SLURM_TASK_PID=$$ {asking}; true"]
    ours, terminal = pty.openpty()
    name = os.ttyname(terminal)
    ran = subprocess.run(
        command,
        env=os.environ | task(rank=0, PTY_PORT=4000, TASK_PID=0),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=terminal,
        text=True,
        start_new_session=True,
        preexec_fn=(lambda: os.open(name, os.O_RDWR)) if has_terminal else None,  # a session takes the first it opens
    )
    os.close(ours)
    os.close(terminal)
    assert ran.stdout == f"{is_task}\n"


@pytest.mark.parametrize(("tasks", "exports"), [(2, True), (1, False)], ids=["tasks", "ranks that one task spawned"])
def test_the_script_finds_sruns_place_under_torchruns_names(two, tasks, exports):
    def join(rank):
        after_task(mock.patch.dict(os.environ, task(rank * exports, tasks, 0, GTIDS=rank), clear=True))
        bootstrap.ensure_process_group(torch.device("cpu"), timedelta(seconds=60))
        return [os.environ.get(name) for name in PLACE]

    assert two.run(join) == [[str(rank), "2", "0", "1", "n1"] if exports else [None] * 5 for rank in range(2)]


def test_trainer_finds_sruns_place_before_any_engine_is_made():
    code = f"import os, zerofit; zerofit.compat.install(); print(*map(os.environ.get, {PLACE}))"
    ran = subprocess.run([sys.executable, "-c", code], env=os.environ | task(), capture_output=True, text=True)
    assert (ran.stdout, ran.stderr) == ("3 5 1 2 n1\n", "")
