import os
import time
from unittest import mock

import pytest

from tests.support.models import Weights
from tests.support.parity import Case, every_stage, start_case, train_engine
from tests.support.ranks import after_task, start
from tests.support.transports import BOTH_KINDS, TRANSPORTS
from zerofit import ZerofitError
from zerofit.comm import bootstrap, world
from zerofit.comm.link import Link
from zerofit.comm.ordering import exchange
from zerofit.comm.ordering.schedule import make_schedule
from zerofit.comm.transports.base import Transport


def test_exchange_gives_each_distinct_message_under_its_lowest_sender(three):
    def run(rank):
        link = start(Weights(w=1), {})._model().world.link
        return [exchange.all_gather(link, message, "a test") for message in ("same", rank > 0, "x" * 3000 * rank)]

    assert three.run(run) == [[{0: "same"}, {0: False, 1: True}, {0: "", 1: "x" * 3000, 2: "x" * 6000}]] * 3


@every_stage
def test_steady_step_talks_no_more_for_a_deep_model_than_for_a_shallow_one(two, stage):
    def exchanges(rank, depth):
        case = Case(lambda: Case.model(depth=depth))
        engine = start_case(case, stage, rank, TRANSPORTS[0])
        train_engine(engine, case)
        with mock.patch.object(exchange, "all_gather", side_effect=exchange.all_gather) as spy:
            train_engine(engine, case, steps=[0])
        return spy.call_count - 1  # one is full_state_dict()'s

    assert two.run(lambda rank: [exchanges(rank, depth) for depth in (3, 20)]) == [[5 if stage == 3 else 3] * 2] * 2


def test_no_rank_can_refuse_and_abort_before_the_others_have_connected(two, tmp_path):
    def connect_slowly(timeout):
        link = Link(timeout)
        time.sleep(0.3 * link.rank)
        (tmp_path / f"connected{link.rank}").touch()
        return link

    def run(rank):
        with mock.patch.object(world, "Link", connect_slowly), pytest.raises(ZerofitError, match="but got a str"):
            start("no model", {})
        return len(list(tmp_path.iterdir()))

    assert two.run(run) == [2, 2]


def test_schedule_moves_gathers_ahead_and_leaves_reductions():
    gathers, unsharded = {1, 2, 3}, ~3
    schedule = make_schedule([unsharded, 13, 2, 12, 1, 11], lambda number: 1 if number in gathers else None)
    assert [list(slot.issues) for slot in schedule] == [[2], [13], [1], [12], [], [11]]


@pytest.mark.parametrize(
    ("hosts", "first"), [("a", "a"), ("a1,b2", "a1"), ("gpu[03-06,09],cpu1", "gpu03"), ("r[1,3]n-[7-8]", "r1n-7")]
)
def test_srun_names_the_rendezvous_address(hosts, first):
    slurm = {"STEP_NUM_TASKS": "4", "PROCID": "3", "LOCALID": "1", "STEP_NODELIST": hosts, "JOB_ID": "7"}
    with mock.patch.dict("os.environ", {f"SLURM_{key}": value for key, value in slurm.items()}, clear=True) as env:
        place = bootstrap.find_rank_info()
        bootstrap._set_rendezvous_address(place)
        assert (place.rank, place.size, env["MASTER_ADDR"]) == (3, 4, first)


@pytest.mark.parametrize(
    ("environment", "gpus", "chosen"),
    [
        ({"RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, 4, 2),
        ({"RANK": "1", "WORLD_SIZE": "2"}, 4, 3),
        ({}, 4, 3),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}, 4, 1),
        ({"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "1"}, 1, 0),
    ],
)
def test_gpu_is_the_local_ranks_or_else_the_one_that_the_script_chose(environment, gpus, chosen):
    cuda = {"is_available": lambda: True, "device_count": lambda: gpus, "current_device": lambda: 3}
    with (
        mock.patch.dict("os.environ", environment, clear=True),
        mock.patch.multiple("torch.cuda", set_device=mock.DEFAULT, **cuda),
    ):
        assert str(bootstrap.select_device()) == f"cuda:{chosen}"


def test_rank_that_dies_while_the_others_wait_for_their_devices_is_named(three):
    def run(rank):
        world = start(Weights(w=1), {})._model().world
        after_task(mock.patch("zerofit.comm.link._PROBE_SECONDS", 0.05))
        ends = time.monotonic() + 0.3
        world.link.wait_for_device(lambda: time.monotonic() > ends, "a long wait among living ranks")
        world.control.barrier("a test")
        if rank == 1:
            os._exit(1)
        world.link.wait_for_device(lambda: False, "a collective")

    first, _, last = three.attempt(run)
    assert all("could not finish a collective. Rank 1 is gone" in each.message for each in (first, last))


def test_rank_that_dies_inside_the_steps_collective_is_named(two):
    def run(rank):
        engine = start_case(Case(), 3, rank, BOTH_KINDS[0])
        if rank == 1:
            after_task(mock.patch.object(Transport, "all_reduce", lambda *_: time.sleep(0.2) or os._exit(1)))
        train_engine(engine, Case())

    assert "could not finish adding up the gradient norm. Rank 1 is gone" in two.attempt(run)[0].message
