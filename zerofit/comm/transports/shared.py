"""A transport whose ranks read each other's buffers in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from zerofit.comm.link import Link
from zerofit.comm.ordering import exchange
from zerofit.comm.transports.base import Deliver, PairwiseTransport, Wait
from zerofit.comm.transports.shared_memory import Mapping, map_together, whole_pages
from zerofit.comm.world import World

_ELSEWHERE = -1


class SharedTransport(PairwiseTransport):
    """Its operations are over when they return: with the cores busy computing, overlap would gain nothing.

    `buffers` holds a table in which each rank posts an offset, and then an equal region for each rank. An operation
    on a tensor that some rank did not get from `allocate` goes over gloo.
    """

    link: Link

    def __init__(self, link: Link, weights: Mapping, buffers: Mapping, region_bytes: int) -> None:
        super().__init__(link)
        self.weights, self._buffers = weights, buffers
        self._offsets = buffers.shared(0, link.size, torch.int64)
        start = whole_pages(self._offsets.nbytes) + link.rank * region_bytes
        self._region = range(start, start + region_bytes)
        self._next_buffer, self._next_weights = start, 0

    @classmethod
    def open(cls, world: World, weights: Sequence[int], buffers: Sequence[int]) -> "SharedTransport | None":
        """With room for weights that all ranks share, and for buffers on each rank, of these sizes in bytes."""
        region_bytes = sum(map(whole_pages, buffers))
        # Two files, because a model's weights outlive its engine.
        for_weights = map_together(world, sum(map(whole_pages, weights)))
        for_buffers = for_weights and map_together(world, whole_pages(8 * world.size) + world.size * region_bytes)
        return cls(world.link, for_weights, for_buffers, region_bytes) if for_weights and for_buffers else None

    def allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        offset = self._next_buffer
        self._next_buffer += whole_pages(size * dtype.itemsize)
        assert self._next_buffer <= self._region.stop, "the plan lists every buffer"
        return self._buffers.shared(offset, size, dtype)

    def allocate_weights(self, size: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The shared and the private view of memory that is the same on every rank."""
        offset = self._next_weights
        self._next_weights += whole_pages(size * dtype.itemsize)
        return self.weights.shared(offset, size, dtype), self.weights.private(offset, size, dtype)

    def fence(self, activity: str) -> None:
        exchange.all_gather(self.link, None, activity)

    @contextmanager
    def _reading(self, mine: Tensor, activity: str) -> Iterator[list[Tensor] | None]:
        """Every rank's `mine`, by rank, which none changes until all have left."""
        offset = mine.data_ptr() - self._offsets.data_ptr()
        self._offsets[self.link.rank] = offset if offset in self._region else _ELSEWHERE
        self.fence(activity)
        offsets = self._offsets.tolist()
        yield None if _ELSEWHERE in offsets else [self._buffers.shared(at, mine.numel(), mine.dtype) for at in offsets]
        self.fence(activity)

    def all_gather(self, whole: Tensor, shard: Tensor, activity: str) -> Wait:
        with self._reading(shard, activity) as shards:
            for part, theirs in zip(whole.chunk(self.link.size), shards or (), strict=False):
                if part.data_ptr() != theirs.data_ptr():
                    part.copy_(theirs)
        return _over if shards else super().all_gather(whole, shard, activity)

    def reduce_scatter(self, whole: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        link = self.link
        with self._reading(whole, activity) as wholes:
            if wholes:
                deliver([wholes[rank].chunk(link.size)[link.rank] for rank in (link.rank, *link.peers())])
                return _over
        inbox = whole.new_empty(whole.numel() // link.size * (link.size - 1))
        return super().reduce_scatter(whole, inbox, deliver, activity)


def _over() -> None:
    return None
