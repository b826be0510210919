"""The steps that the launcher asks srun for. scontrol is a stand-in that prints what SLURM 22.05's does."""

import os
import shlex

import pytest

from zerofit.launcher.routes import Route

SCONTROL = """#!/bin/sh
case "$*" in
  "show hostnames -- n[1-2]" | "show hostnames -- n1,n2") echo n1 n2 ;;
  "show hostnames -- "*) echo "$4" ;;
  *"show job 7") echo "JobId=8 Nodes=n[1-2] CPU_IDs=0 Mem=1 GRES=gpu:9(IDX:0-8)"; echo "JobId=7 NumNodes=2 $RECORD" ;;
  *) exit 1 ;;
esac
"""


def nodes(names, gres):
    return f"  Nodes={names} CPU_IDs=0-3,8 Mem=100 GRES={gres} "


@pytest.fixture
def gpu_options(launch, script, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "hosts").write_text("n1 slots=1\nn2 slots=1\n")

    def of(record, *flags, **variables):
        allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": str(tmp_path), "RECORD": record}
        for name, value in (allocation | variables).items():
            monkeypatch.setenv(name, value)
        code, shown, errors = launch("--dry-run", "-H", "hosts", *flags, script(""))
        assert code == 0, errors
        commands = map(shlex.split, shown.splitlines()[-2:])
        return [" ".join(word for word in words if word.startswith(("--gres", "--gpu"))) for words in commands]

    return of


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (nodes("n[1-2]", "gpu:a100:2(IDX:0-1)") + "TresPerTask=gres:gpu:1", ["--gres=gpu:2"] * 2),
        (nodes("n1", "gpu:4(IDX:0-3)") + nodes("n2", "gpu:a:1(IDX:0),gpu:b:3(IDX:1,2,5)"), ["--gres=gpu:4"] * 2),
        (nodes("n1", "gpu:4(IDX:0-3)") + nodes("n2", "gpu:2(IDX:0-1)"), ["--gpus=4", "--gpus=2"]),
        (nodes("n[1-2]", "gpu:a100:4(IDX:0-3)") + "TresPerNode=gres:gpu:a100:2", ["--gres=gpu:a100:2"] * 2),
        (nodes("n[1-2]", "gpu:2(IDX:0-1),nic:1(IDX:0)") + "TresPerNode=gres/nic:1", ["--gres=gpu:2,nic:1"] * 2),
    ],
    ids=["per task", "two types", "uneven", "part of an exclusive node", "with another resource"],
)
def test_each_agent_gets_its_hosts_gpus(gpu_options, record, expected):
    assert gpu_options(record) == [f"{each} --gpu-bind=none" for each in expected]


def test_a_job_without_gpus_asks_for_none(gpu_options):
    assert gpu_options(nodes("n[1-2]", "")) == ["", ""]


def test_the_users_own_request_replaces_the_launchers(gpu_options):
    assert gpu_options(nodes("n[1-2]", "gpu:2(IDX:0-1)"), "--launcher-args=--gpus=1") == ["--gpus=1"] * 2


def test_without_scontrol_the_hosts_are_like_this_one(gpu_options):
    assert gpu_options("", PATH="/nowhere", SLURM_GPUS_ON_NODE="3") == ["--gres=gpu:3 --gpu-bind=none"] * 2


def test_srun_does_not_inherit_what_was_asked_for_each_task(monkeypatch):
    asked = {"SLURM_NTASKS_PER_GPU", "SLURM_GPUS_PER_TASK", "SLURM_TRES_BIND", "SLURM_GPUS"}
    for name in (*asked, "SLURM_JOB_ID"):
        monkeypatch.setenv(name, "1")
    assert os.environ.keys() - Route("slurm").environment().keys() == asked
