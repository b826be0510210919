"""The transport alone. On a GPU this is the first test to run, since all others need it."""

from unittest import mock

import torch
import torch.distributed as dist

from tests.support.models import Weights
from tests.support.parity import Case, assert_same_weights, every_stage, start_case, train_engine, train_plain
from tests.support.ranks import DEVICE, after_task, start
from tests.support.transports import BOTH_KINDS, use_transport
from zerofit import torch_internals
from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World
from zerofit.engine.engine import insides_of


def test_gather_and_reduction_work_in_place(two):
    def run(rank):
        engine = start(Weights(w=1), {"communication": use_transport(BOTH_KINDS[0])})
        transport, full = insides_of(engine).model.world.transport, torch.arange(4.0) + 10 * rank
        shard = full.chunk(2)[rank]
        transport.reduce_scatter(full, None, lambda addends: shard.copy_(sum(addends)), "testing")()
        transport.all_gather(full, shard, "testing")()
        return full.tolist()

    assert two.run(run) == [[10, 12, 14, 16]] * 2


@every_stage
def test_one_rank_that_is_made_to_issue_its_collectives_trains_like_plain_pytorch(one, stage):
    """A rank alone has no use for NCCL. Where ranks cannot share a GPU over it, only this test reaches it."""

    def open_transport(world):
        new_group = torch_internals.new_nccl_group if DEVICE == "cuda" else lambda _: dist.new_group(backend="gloo")
        world._device_groups = [new_group(world.link.timeout) for _ in range(2)]
        return Transport(world.link, *world._device_groups)

    def run(rank):
        after_task(mock.patch.object(World, "_open_transport", open_transport))
        names = "all_gather_flat", "reduce_scatter_flat"
        spies = [after_task(mock.patch.object(torch_internals, n, wraps=getattr(torch_internals, n))) for n in names]
        weights = train_engine(start_case(Case(), stage, rank, "pairwise"), Case())
        assert all(spy.called for spy in spies)
        return weights

    assert_same_weights(one.run(run)[0], train_plain(Case(), 1))
