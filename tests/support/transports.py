"""Chooses how the ranks of a test move tensors."""

from unittest import mock

import torch

from tests.support.ranks import DEVICE, after_task
from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World

TRANSPORTS = ["pairwise", "late", "shared"] if DEVICE == "cpu" else ["nccl"]
# The first two differ only inside the transport, so most tests take the one that GPUs get.
BOTH_KINDS = TRANSPORTS[-2:]
LATE = BOTH_KINDS[0]


def _same_bits(a, b):
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


class LateTransport(Transport):
    """The calls that NCCL gets, run on gloo, with the worst timing that a stream allows.

    From an operation's start until its wait, its output is NaN, and its input must not change.
    """

    def all_gather(self, full, shard, activity):
        sent, received = shard.clone(), torch.empty_like(full)
        wait = super().all_gather(received, sent, activity)
        for part in full.chunk(self.link.size):
            if part.data_ptr() != shard.data_ptr():
                part.view(torch.uint8).fill_(255)  # NaN in every floating-point type
        poisoned = full.clone()

        def finish():
            wait()
            assert _same_bits(shard, sent) and _same_bits(full, poisoned), f"written while {activity}"
            full.copy_(received)

        return finish

    def reduce_scatter(self, full, inbox, deliver, activity):
        def arrive(addends):
            assert _same_bits(full, poisoned), f"written while {activity}"
            deliver([mine.copy_(*addends)])

        wait = super().reduce_scatter(full.clone(), inbox, arrive, activity)
        mine = full.chunk(self.link.size)[self.link.rank].fill_(torch.nan)
        poisoned = full.clone()
        return wait

    def start_all_reduce(self, tensor, activity):
        wait = super().start_all_reduce(total := tensor.clone(), activity)
        poisoned = tensor.fill_(torch.nan).clone()

        def finish():
            wait()
            assert _same_bits(tensor, poisoned), f"written while {activity}"
            tensor.copy_(total)

        return finish

    def swap_parts(self, received, sent, activity):
        arriving, before = torch.empty_like(received), sent.clone()
        wait = super().swap_parts(arriving, before, activity)
        received.fill_(255)

        def finish():
            wait()
            assert _same_bits(sent, before), f"written while {activity}"
            received.copy_(arriving)

        return finish

    def send(self, tensor, peer, activity):
        """It blocks until the peer has it, as a kernel of NCCL's does if it cannot run beside others."""
        super().send(tensor, peer, activity)()
        return lambda: None

    def receive(self, tensor, peer, activity):
        super().receive(arriving := torch.empty_like(tensor), peer, activity)()
        tensor.view(-1).view(torch.uint8).fill_(255)
        return lambda: tensor.copy_(arriving)


class ImmediateTransport(Transport):
    """The same calls with no overlap: each operation is over when it returns."""

    def all_gather(self, *arguments):
        super().all_gather(*arguments)()
        return lambda: None

    def reduce_scatter(self, *arguments):
        super().reduce_scatter(*arguments)()
        return lambda: None

    def start_all_reduce(self, *arguments):
        super().start_all_reduce(*arguments)()
        return lambda: None


def use_transport(name):
    """On a rank, before the first engine starts. Gives the config's `communication` section."""
    if double := {"late": LateTransport, "immediate": ImmediateTransport}.get(name):
        after_task(mock.patch.object(World, "_open_transport", lambda world: double(world.link)))
    return {"shared_memory": name == "shared"}
