"""Gathers and reductions whose payload is block-wise int8. A rank's own shard never travels, and stays exact."""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from zerofit.comm.transports.base import Deliver, Transport, Wait
from zerofit.comm.world import World
from zerofit.config.mesh import MeshShape
from zerofit.ops import quantising
from zerofit.ops.kernels import load_kernels
from zerofit.ops.toolchain import OpUnavailable
from zerofit.zero.storage.flat import Flat


def _quantiser(device: torch.device) -> quantising.Quantiser:
    """The kernels and the fallback give the same bits, so ranks need not agree on one."""
    with contextlib.suppress(OpUnavailable):
        return load_kernels(device)
    return quantising


def _packed_rows(like: Tensor, size: int, ranks: int) -> Tensor:
    return like.new_empty(quantising.packed_bytes(size), dtype=torch.uint8).view(ranks, -1)


class Int8Gathers:
    """A `GatherHook`."""

    def __init__(self, device: torch.device) -> None:
        self._ops = _quantiser(device)

    def before_gather(self, flat: Flat, shard: Tensor) -> Tensor:
        rows = _packed_rows(shard, flat.layout.size, flat.layout.ranks)
        self._ops.quantise(shard, rows[flat.transport.link.rank])
        return rows

    def after_gather(self, flat: Flat, rows: Tensor, shards: Tensor) -> None:
        self._ops.dequantise(rows.view(-1), shards.view(-1))


class Int8Reductions:
    """Each part goes straight to the rank with that shard, so it is rounded once, and not at each hop of a ring."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._ops = transport, _quantiser(device)
        self._rank, self._ranks = transport.link.rank, transport.link.size

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        sent, received = (_packed_rows(full, len(full), self._ranks) for _ in range(2))
        mine = full.chunk(self._ranks)[self._rank]
        self._ops.quantise(full, sent.view(-1))
        sent[self._rank].zero_()
        wait = self._transport.swap_parts(received.view(-1), sent.view(-1), activity)

        def finish() -> None:
            wait()
            theirs = torch.empty_like(mine, dtype=torch.float32)
            self._ops.dequantise(received.view(-1), theirs)  # it adds up the rows
            deliver([mine, theirs])

        return finish


class Int8ReductionsBetweenHosts(Int8Reductions):
    """If every rank sent its own gradient, more would leave a host than under NCCL's exact ring. So a host's ranks
    add theirs up first, exactly, and each sends a part of that sum."""

    def __init__(self, near: Transport, far: Transport, device: torch.device) -> None:
        super().__init__(far, device)
        self._near = near

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        near, per_host = self._near, self._near.link.size
        by_neighbour = full.view(self._ranks, per_host, -1).transpose(0, 1).flatten()
        of_host = full.new_zeros(len(full) // per_host, dtype=torch.float32)

        def add_up(addends: Sequence[Tensor]) -> None:
            for addend in addends:
                of_host.add_(addend)

        inbox = full.new_empty(len(full) - len(of_host)) if near.needs_inbox else None
        near.reduce_scatter(by_neighbour, inbox, add_up, activity)()
        return super().reduce_scatter(of_host, None, deliver, activity)


def open_reductions(world: World, shape: MeshShape, shards: Transport, per_host: int) -> Int8Reductions:
    """Call it on every rank. `per_host` ranks of the group `shards` add up their gradients first."""
    if per_host == 1:
        world.connect_pairs(shards)
        return Int8Reductions(shards, world.device)
    replicas = shape.pipeline * shape.data_parallel // shape.shard
    by_host = MeshShape(replicate=replicas, far=shape.shard // per_host, near=per_host, tensor=shape.tensor)
    near, far = (world.group(by_host.groups(frozenset({axis}))) for axis in ("near", "far"))
    world.connect_pairs(far)
    return Int8ReductionsBetweenHosts(near, far, world.device)
