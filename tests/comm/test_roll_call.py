"""Every wait ends by its deadline, and names a rank."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from datetime import timedelta
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support.parity import Case, start_case
from tests.support.transports import TRANSPORTS
from zerofit import RankError
from zerofit.comm import roll_call
from zerofit.comm.roll_call import RollCall, wait_for_all_ranks

MOMENT = timedelta(seconds=0.1)


@pytest.fixture
def frozen_store(monkeypatch):
    """It takes what it is sent, and never answers."""
    monkeypatch.setattr(roll_call, "_STORE_SECONDS", 0.1)
    monkeypatch.setattr(roll_call, "_ROLL_CALL_SECONDS", 0.1)
    thaw = threading.Event()
    yield mock.Mock(**{f"{name}.side_effect": lambda *_: thaw.wait() and 1 / 0 for name in ("get", "wait")})
    thaw.set()


def test_frozen_store_is_named_at_start_up_and_after_a_failure(frozen_store):
    with pytest.raises(RankError, match=r"Rank 1 could not join .* rank 0, or the launcher on its host, is frozen"):
        wait_for_all_ranks(lambda: frozen_store, "start", 1, 2, MOMENT)
    assert "is frozen or gone" in RollCall(frozen_store, 1, 2).verdict(MOMENT)


def test_ranks_that_never_reach_initialize_are_named():
    store = dist.HashStore()
    with pytest.raises(RankError, match=r"Rank 0, 2, 3 did not reach zerofit.initialize\(\) within 0.1 s"):
        wait_for_all_ranks(lambda: store, "start", 1, 4, MOMENT)
    with pytest.raises(RankError, match="Rank 0, 2 did not"):
        wait_for_all_ranks(lambda: store, "start", 3, 4, MOMENT)


def test_reports_from_before_a_restart_do_not_count():
    store = dist.HashStore()
    store.set("log", json.dumps({"rank": 1, "lost": 0, "timed_out": False}) + "\n")
    (first := RollCall(store, 0, 2)).report_in(1, timed_out=False)
    assert first.verdict(MOMENT).startswith("Rank 1 is gone")


def test_wait_for_a_device_ends_at_the_deadline_though_the_frozen_rank_keeps_its_connections(two, tmp_path):
    def run(rank):
        link = start_case(Case(), 1, rank, TRANSPORTS[0])._model().world.link
        if rank == 0:
            link.timeout = MOMENT
            try:
                link.wait_for_device(lambda: False, "adding up")
            finally:
                (tmp_path / "done").touch()
        while not (tmp_path / "done").exists():
            threading.Event().wait(0.05)

    assert "Rank 1 did not take part within 0.1 s" in two.attempt(run)[0].message


SCRIPT = """if 1:
    import os, signal, sys, torch, zerofit
    frozen, when = sys.argv[1:]
    def freeze(now):
        if (os.environ["RANK"], now) == (frozen, when):
            os.kill(os.getpid(), signal.SIGSTOP)
    torch.optim.SGD([torch.ones(1, requires_grad=True)])  # its imports must not count against the deadline
    freeze("start")
    config = {"optimizer": {"type": "SGD"}, "zero_optimization": {"stage": 3}, "communication": {"timeout_seconds": 15}}
    engine = zerofit.initialize(torch.nn.Linear(2, 1), config)
    engine.backward(engine(torch.ones(2, device=engine.device)).sum())
    freeze("step")
    engine.step()
    freeze("save")
    engine.save_checkpoint("saved", background=True)"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("frozen", "when", "message"),
    [
        (0, "start", "rank 0, or the launcher on its host, is frozen or gone"),
        (1, "start", "Rank 1 did not reach zerofit.initialize()"),
        (0, "step", "rank 0, or the launcher on its host, is frozen or gone"),
        (1, "save", "Rank 1 did not take part"),
    ],
)
def test_process_ends_with_an_error_that_names_a_frozen_rank(tmp_path, frozen, when, message):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    command, options = [sys.executable, "-c", SCRIPT, str(frozen), when], {"stderr": subprocess.PIPE, "text": True}
    places = [job | {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": ""} for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=tmp_path, env=os.environ | place, **options) for place in places]
    try:
        said = ranks[1 - frozen].communicate(timeout=120)[1]
    finally:
        for rank in ranks:
            rank.send_signal(signal.SIGKILL)
            rank.wait()
    assert ranks[1 - frozen].returncode == 1 and message in said, said
