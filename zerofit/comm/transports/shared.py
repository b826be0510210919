"""A transport whose ranks read each other's buffers in place."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from zerofit.comm.link import Link
from zerofit.comm.ordering import exchange
from zerofit.comm.transports.base import Deliver, Wait
from zerofit.comm.transports.pairwise import PairwiseTransport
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
        if not for_weights:
            return None
        for_buffers = map_together(world, whole_pages(8 * world.size) + world.size * region_bytes)
        return cls(world.link, for_weights, for_buffers, region_bytes) if for_buffers else None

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

    @contextmanager
    def writing_weights(self) -> Iterator[None]:
        """A rank's weights are the other ranks' shards themselves. So none may write until all have stopped reading,
        and none may read again until all have written."""
        self._fence("writing the weights")
        yield
        self._fence("publishing the weights")

    def _fence(self, activity: str) -> None:
        exchange.all_gather(self.link, None, activity)

    @contextmanager
    def _reading(self, mine: Tensor, activity: str) -> Iterator[list[Tensor] | None]:
        """Every rank's `mine`, by rank, which none changes until all have left. None if one is not in `buffers`."""
        offset = mine.data_ptr() - self._offsets.data_ptr()
        self._offsets[self.link.rank] = offset if offset in self._region else _ELSEWHERE
        self._fence(activity)
        offsets = self._offsets.tolist()
        if _ELSEWHERE in offsets:
            yield None
        else:
            yield [self._buffers.shared(offset, mine.numel(), mine.dtype) for offset in offsets]
        self._fence(activity)

    def all_gather(self, full: Tensor, shard: Tensor, activity: str) -> Wait:
        with self._reading(shard, activity) as shards:
            if shards:
                for part, theirs in zip(full.chunk(self.link.size), shards, strict=True):
                    if part.data_ptr() != theirs.data_ptr():
                        part.copy_(theirs)
                return _over
        return super().all_gather(full, shard, activity)

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        link = self.link
        with self._reading(full, activity) as fulls:
            if fulls:
                deliver([fulls[rank].chunk(link.size)[link.rank] for rank in (link.rank, *link.peers)])
                return _over
        inbox = full.new_empty(full.numel() // link.size * (link.size - 1))
        return super().reduce_scatter(full, inbox, deliver, activity)


def _over() -> None:
    return None
