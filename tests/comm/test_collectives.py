"""The transport alone. On a GPU this is the first test to run, since all others need it."""

import torch

from tests.support.models import Weights
from tests.support.ranks import start
from tests.support.transports import BOTH_KINDS, use_transport
from zerofit.engine.engine import insides_of


def test_gather_and_reduction_work_in_place(two):
    def run(rank):
        engine = start(Weights(w=1), {"communication": use_transport(BOTH_KINDS[0])})
        transport, whole = insides_of(engine).model.world.transport, torch.arange(4.0) + 10 * rank
        shard = whole.chunk(2)[rank]
        transport.reduce_scatter(whole, None, lambda addends: shard.copy_(sum(addends)), "testing")()
        transport.all_gather(whole, shard, "testing")()
        return whole.tolist()

    assert two.run(run) == [[10, 12, 14, 16]] * 2
