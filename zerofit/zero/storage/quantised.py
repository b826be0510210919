"""Gathers and reductions whose payload is block-wise int8. A rank's own shard never travels, and stays exact."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from zerofit.comm.transports.base import Deliver, Transport, Wait
from zerofit.comm.world import World
from zerofit.config.parallel import MeshShape
from zerofit.ops import quantising
from zerofit.ops.kernels import load_kernels
from zerofit.ops.toolchain import OpUnavailable


class Quantised:
    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self.allocate = transport, transport.allocate
        self._rank, self._ranks = transport.link.rank, transport.link.size
        self._ops: quantising.Quantiser = quantising  # it gives the same bits, so ranks need not agree on it
        with contextlib.suppress(OpUnavailable):
            self._ops = load_kernels(device)

    def _packed_like(self, whole: Tensor) -> Tensor:
        """A row for each rank."""
        return whole.new_empty(quantising.packed_bytes(len(whole)), dtype=torch.uint8).view(self._ranks, -1)

    def all_gather(self, whole: Tensor, shard: Tensor, activity: str) -> Wait:
        packed, parts = self._packed_like(whole), whole.view(self._ranks, -1)
        self._ops.quantise(shard, packed[self._rank])
        wait = self._transport.all_gather(packed.view(-1), packed[self._rank], activity)

        def finish() -> None:
            wait()
            for others in (slice(0, self._rank), slice(self._rank + 1, None)):
                self._ops.dequantise(packed[others].view(-1), parts[others].view(-1))
            parts[self._rank].copy_(shard)

        return finish

    def reduce_scatter(self, whole: Tensor, _inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        """Each part goes straight to its owner, so it is rounded once, and not at each hop of a ring."""
        sent, received, mine = self._packed_like(whole), self._packed_like(whole), whole.chunk(self._ranks)[self._rank]
        self._ops.quantise(whole, sent.view(-1))
        sent[self._rank].zero_()
        wait = self._transport.swap_parts(received.view(-1), sent.view(-1), activity)

        def finish() -> None:
            wait()
            self._ops.dequantise(received.view(-1), theirs := torch.empty_like(mine, dtype=torch.float32))
            deliver([mine, theirs])

        return finish


class QuantisedBetweenHosts(Quantised):
    """If every rank sent its own gradient, more would leave a host than under NCCL's exact ring. So a host's ranks
    add theirs up first, exactly, and each sends a part of that sum."""

    def __init__(self, near: Transport, far: Transport, device: torch.device) -> None:
        super().__init__(far, device)
        self._near = near

    def reduce_scatter(self, whole: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        near, per_host = self._near, self._near.link.size
        by_neighbour = whole.view(self._ranks, per_host, -1).transpose(0, 1).flatten()
        of_host = whole.new_zeros(len(whole) // per_host, dtype=torch.float32)

        def add_up(addends: Sequence[Tensor]) -> None:
            for addend in addends:
                of_host.add_(addend)

        inbox = whole.new_empty(len(whole) - len(of_host)) if near.needs_inbox else None
        near.reduce_scatter(by_neighbour, inbox, add_up, activity)()
        return super().reduce_scatter(of_host, None, deliver, activity)


def open_reductions(world: World, shape: MeshShape, adding_up_first: int) -> Quantised:
    """Call it on every rank."""
    if adding_up_first == 1:
        world.connect_pairs(shards := world.mesh(shape).shards)
        return Quantised(shards, world.device)
    hosts = world.mesh(MeshShape(shape.replicate, shape.shard // adding_up_first, adding_up_first * shape.tensor))
    in_a_host = MeshShape(shape.data_parallel // adding_up_first, adding_up_first, shape.tensor)
    near = hosts.tensor if shape.tensor == 1 else world.mesh(in_a_host).shards
    world.connect_pairs(hosts.shards)
    return QuantisedBetweenHosts(near, hosts.shards, world.device)
