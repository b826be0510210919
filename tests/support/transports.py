"""Chooses how the ranks of a test move tensors."""

from unittest import mock

import torch

from tests.support.ranks import DEVICE, after_task
from zerofit.comm.transport import Transport
from zerofit.comm.world import World

TRANSPORTS = ["pairwise", "late"] if DEVICE == "cpu" else ["nccl"]


def _same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


class LateTransport(Transport):
    """The calls that NCCL gets, run on gloo, with the worst timing that a stream allows.

    From an operation's start until its wait, its output is NaN, and its input must not change.
    """

    def __init__(self, link):
        super().__init__(link, link.group, link.group)

    def all_gather(self, whole, shard, activity):
        sent, received = shard.clone(), torch.empty_like(whole)
        wait = super().all_gather(received, sent, activity)
        for part in whole.chunk(self.link.size):
            if part.data_ptr() != shard.data_ptr():
                part.fill_(torch.nan)
        poisoned = whole.clone()

        def finish():
            wait()
            assert _same_bits(shard, sent) and _same_bits(whole, poisoned), f"written while {activity}"
            whole.copy_(received)

        return finish

    def reduce_scatter(self, whole, inbox, activity):
        addends = super().reduce_scatter(whole.clone(), inbox, activity)
        mine = whole.chunk(self.link.size)[self.link.rank].fill_(torch.nan)
        poisoned = whole.clone()

        def finish():
            (total,) = addends()
            assert _same_bits(whole, poisoned), f"written while {activity}"
            return [mine.copy_(total)]

        return finish


def use_transport(name):
    """On a rank, before the first engine starts."""
    if name == "late":
        after_task(mock.patch.object(World, "_open_transport", lambda world: LateTransport(world.link)))
    return {}
