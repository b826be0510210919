"""With the real wandb, offline."""

import json
import os
import struct
import subprocess
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from tests.support.ranks import after_task, start
from tests.support.sampling import slow

CONFIG = {"optimizer": {"type": "SGD"}, "monitor": {"every_steps": 1}, "wandb": {"enabled": True, "project": "toy"}}
CONFIG["train_batch_size"] = 1
STEPS = 5

pytestmark = pytest.mark.skipif(not find_spec("wandb"), reason="needs wandb")


def offline(folder):
    folders = {f"WANDB_{kind}DIR": str(folder) for kind in ("", "CONFIG_", "CACHE_", "DATA_")}
    return folders | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}


def messages_in(data):
    """The file is a LevelDB log: after a header, pieces with headers of their own, in blocks of 32 KiB."""
    at, pieces = 7, b""
    while at + 7 <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or last
            yield pieces
            pieces = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def runs_in(folder):
    """By project, each run's rows."""
    from wandb.proto.wandb_internal_pb2 import Record

    runs = {}
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        records = [Record.FromString(message) for message in messages_in(path.read_bytes())]
        project = next(record.run.project for record in records if record.HasField("run"))
        assert project not in runs
        rows = (record.history.item for record in records if record.HasField("history"))
        runs[project] = [{i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in row} for row in rows]
    return runs


def points(rows, name, axis="_step"):
    return [(row[axis], row[name]) for row in rows if name in row]


def run_script(ranks, folder, before=None, after_step=None):
    """The loss of step N is 1000 + N."""

    def script(_rank):
        after_task(mock.patch.dict(os.environ, offline(folder)))
        warning = after_task(mock.patch("zerofit.training.monitor.sinks._log.warning"))
        import wandb

        before and before(wandb)
        engine = start(torch.nn.Linear(2, 1), CONFIG)
        for step in range(1, STEPS + 1):
            engine.backward(engine(torch.ones(2)).sum() * 0 + 1000 + step)
            engine.step()
            after_step and after_step(wandb, step)
        engine.destroy()
        wandb.finish()
        wandb.teardown()
        return [call.args for call in warning.call_args_list]

    (warnings,) = ranks.run(script)
    assert not any("has failed" in warning[0] for warning in warnings), warnings
    return runs_in(folder)


LOSSES = [(step, 1000 + step) for step in range(1, STEPS + 1)]


def open_run(wandb):
    wandb.init(project="mine")


@pytest.mark.parametrize("first", [0, *slow(1)])
def test_the_scripts_run_keeps_its_points_and_gets_the_monitors(one, tmp_path, first):
    runs = run_script(one, tmp_path, open_run, lambda wandb, step: wandb.log({"loss": -step}, step=step - 1 + first))
    assert list(runs) == ["mine"]
    assert points(runs["mine"], "loss") == [(step - 1 + first, -step) for step in range(1, STEPS + 1)]
    assert points(runs["mine"], "zerofit/loss", "zerofit/global_step") == LOSSES[1 - first :]
    assert points(runs["mine"], "Train/Samples/train_loss", "zerofit/global_samples") == LOSSES[1 - first :]


@pytest.mark.slow
def test_a_script_that_logs_seldom_keeps_its_points_and_a_second_run_gets_every_record(one, tmp_path):
    runs = run_script(one, tmp_path, open_run, lambda wandb, step: step == 4 and wandb.log({"epoch": 0}, step=0))
    assert points(runs["mine"], "epoch") == [(0, 0)]
    assert points(runs["toy"], "loss", "global_step") == LOSSES


@pytest.mark.slow
def test_a_script_can_open_and_finish_its_run_while_the_engine_trains(one, tmp_path):
    def after_step(wandb, step):
        if step == 2:
            open_run(wandb)
        if step in (2, 3):
            wandb.log({"mine": step})
        if step == 3:
            wandb.finish()

    runs = run_script(one, tmp_path, after_step=after_step)
    assert points(runs["mine"], "mine") == [(0, 2), (1, 3)] and points(runs["mine"], "zerofit/loss") == [(1, 1003)]
    assert points(runs["toy"], "loss", "global_step") == LOSSES


def test_a_run_that_the_script_has_disabled_gets_no_second_one(one, tmp_path):
    assert run_script(one, tmp_path, lambda wandb: wandb.init(mode="disabled")) == {}


@pytest.mark.slow
def test_a_run_of_its_own_gets_every_record_even_without_destroy(tmp_path):
    code = f"""if 1:
        import torch, zerofit
        engine = zerofit.initialize(torch.nn.Linear(2, 1), {CONFIG})
        for step in range(1, {STEPS + 1}):
            engine.backward(engine(torch.ones(2)).sum() * 0 + 1000 + step)
            engine.step()"""
    environment = os.environ | offline(tmp_path)
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0 and "has failed" not in ran.stderr, ran.stderr
    rows = runs_in(tmp_path)["toy"]
    assert points(rows, "loss", "global_step") == LOSSES
    assert points(rows, "Train/Samples/train_loss", "global_samples") == [(step - 1, loss) for step, loss in LOSSES]
