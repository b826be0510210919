"""Transfers to and from the disk run beside the computation."""

from unittest import mock

import pytest
import torch

from tests.support.parity import Turn, assert_same_weights, squares, start_case, train_engine, train_plain
from tests.support.ranks import DEVICE, after_task
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE
from tests.zero.storage.test_offload import WIDE
from zerofit.device import Transfer
from zerofit.zero.storage.swap import SwapFile

DEEP = WIDE.but(model=lambda: WIDE.model(depth=6))


def start_on_a_late_disk(case, rank, folder, *, as_gpu, events=None):
    """The disk does its work only when it is waited for. Until then a read's target is NaN."""
    events, start = [] if events is None else events, SwapFile.start

    def start_late(swap, offset, memory, *, writes):
        started = len(events)
        sent = memory.clone() if writes else memory.view(torch.uint8).fill_(0xFF)

        def finish():
            assert torch.equal(memory.view(torch.uint8), sent.view(torch.uint8)), "the source changed during a write"
            start(swap, offset, memory, writes=writes).wait()
            events.append(("write" if writes else "read", "block" in events[started:]))

        return Transfer(finish)

    if as_gpu:
        play_a_gpu()
    after_task(mock.patch.object(SwapFile, "start", start_late))
    return start_case(case.but(config=offloading("nvme", "nvme", folder)), 3, rank, LATE)


@pytest.mark.parametrize(("size", "as_gpu"), [(1, True), (2, True), (2, False)])
def test_a_block_computes_between_the_start_of_a_transfer_and_its_wait(ranks_of, tmp_path, size, as_gpu):
    def run(rank):
        events = []
        engine = start_on_a_late_disk(DEEP, rank, tmp_path, as_gpu=as_gpu, events=events)
        for block in engine.module.blocks:
            block.up.register_forward_hook(lambda *_: events.append("block"))
            block.up.weight.register_hook(lambda _: events.append("block"))
        weights = train_engine(engine, DEEP)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.step()
        events.clear()
        engine.backward(squares(engine, Turn(0, 1, rank)))  # it adds to the gradient on disk
        return weights, events.count(("read", True)), events.count(("read", False)), events.count(("write", True))

    weights, hidden, exposed, hidden_writes = ranks_of(size).run(run)[0]
    assert_same_weights(weights, train_plain(DEEP, size))
    # 10 gathers and 7 gradients. At the start and the end of a pass there is nothing to hide behind.
    assert hidden + exposed == 17 and exposed <= 4 and hidden_writes >= 3


@pytest.mark.parametrize("as_gpu", [True, False])
def test_weights_that_are_written_after_they_were_read_ahead_are_read_again(two, tmp_path, as_gpu):
    def run(rank):
        engine = start_on_a_late_disk(DEEP, rank, tmp_path, as_gpu=as_gpu)
        with torch.no_grad():
            for _ in range(3):  # the last gather of a pass now reads ahead for the first of the next
                squares(engine, Turn(0, 0, 0))
            for name, _ in engine.module.named_parameters():
                engine.set_full_tensor(name, "weight", engine.full_tensor(name) / 2)
            return squares(engine, Turn(0, 0, 0)).cpu()

    model = DEEP.build()
    model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()})
    assert_same_weights(two.run(run)[0], squares(model, Turn(0, 0, 0)).detach().cpu())


@pytest.mark.skipif(DEVICE != "cpu", reason="uses the double of the device layer")
def test_a_tensor_larger_than_the_bounce_buffers_goes_through_in_parts(two, tmp_path):
    def run(rank):
        after_task(mock.patch("zerofit.zero.plan.memory_plan.Plan.rings", lambda _: {"bounce": 4096}))
        return train_engine(start_on_a_late_disk(WIDE, rank, tmp_path, as_gpu=True), WIDE)

    assert_same_weights(two.run(run)[0], train_plain(WIDE, 2))
