"""A sharded array against the plain tensors that it was cut from."""

import pytest
import torch

from tests.support.models import Weights
from tests.support.ranks import start
from zerofit.engine.engine import insides_of
from zerofit.zero.plan.layout import Layout
from zerofit.zero.storage.array import ShardedArray

SIZES = [5, 0, 150, 1, 33]


@pytest.mark.parametrize("replicated", [False, True])
def test_every_way_in_agrees_with_every_way_out(three, replicated):
    def run(rank):
        model = insides_of(start(Weights(w=1), {})).model
        layout = Layout.pack(SIZES, 3)
        store = model.tiers.on_device(torch.zeros(layout.size if replicated else layout.shard_size))
        array = ShardedArray(layout, model.world.transport, store)
        owners = {position: position % 3 for position in range(len(SIZES))}

        def check(tensors):
            full, owned = array.all_gather("a test"), array.gather(owners, "a test")
            assert list(owned) == [position for position in owners if owners[position] == rank]
            for position, tensor in enumerate(tensors):
                assert torch.equal(full[layout.span(position)], tensor)
                assert torch.equal(array.all_gather_one(position, "a test"), tensor)
                assert torch.equal(owned.get(position, tensor), tensor)

        tensors = [torch.arange(size) + 1000.0 * position for position, size in enumerate(SIZES)]
        for position, tensor in enumerate(tensors):
            array.assign(position, tensor)
        check(tensors)
        array.scatter(owners, {at: -tensors[at] for at in owners if owners[at] == rank}, "a test")
        array.complete_replicas("a test")
        check([-tensor for tensor in tensors])

    three.run(run)
