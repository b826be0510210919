"""Where parameters lie in a flat buffer, and which rank owns which elements. Pure arithmetic."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

# 64 bytes even in a 16-bit type: a cache line, and enough for the widest loads of CPUs and GPUs.
ALIGNMENT = 32
SECTOR = 4096
"""In bytes. Direct I/O needs addresses, offsets and lengths that are multiples of this."""


class Fragment(NamedTuple):
    """The elements of one parameter that lie in some span of the buffer."""

    position: int  # of the parameter in the layout
    in_parameter: slice
    in_span: slice


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class Layout:
    """Parameters of 5, 2 and 4 elements on two ranks, with an alignment of 2:

    a a a a a . b b c c c c
    |- rank 0 -|- rank 1 -|
    """

    sizes: tuple[int, ...]
    offsets: tuple[int, ...]
    ranks: int
    shard_size: int

    @classmethod
    def pack(cls, sizes: Sequence[int], ranks: int, shard_multiple: int = ALIGNMENT) -> "Layout":
        offsets, end = [], 0
        for size in sizes:
            offsets.append(end)
            end += round_up(size, ALIGNMENT)
        return cls(tuple(sizes), tuple(offsets), ranks, round_up(max(end, 1), ranks * shard_multiple) // ranks)

    @classmethod
    def of_one(cls, size: int, ranks: int) -> "Layout":
        """For one tensor by itself, with the least padding."""
        return cls((size,), (0,), ranks, round_up(max(size, 1), ranks) // ranks)

    @property
    def size(self) -> int:
        return self.ranks * self.shard_size

    def shard(self, rank: int) -> slice:
        return slice(rank * self.shard_size, (rank + 1) * self.shard_size)

    def span(self, position: int) -> slice:
        return slice(self.offsets[position], self.offsets[position] + self.sizes[position])

    def holders(self, position: int) -> range:
        """The ranks whose shards have a part of this parameter."""
        span = self.span(position)
        if span.start == span.stop:
            return range(0)
        return range(span.start // self.shard_size, (span.stop - 1) // self.shard_size + 1)

    def position_at(self, offset: int) -> int:
        return bisect_right(self.offsets, offset) - 1

    def fragment(self, position: int, span: slice) -> Fragment | None:
        own = self.span(position)
        start, stop = max(own.start, span.start), min(own.stop, span.stop)
        if start >= stop:
            return None
        return Fragment(
            position, slice(start - own.start, stop - own.start), slice(start - span.start, stop - span.start)
        )

    def fragments(self, span: slice) -> list[Fragment]:
        return [found for position in range(len(self.sizes)) if (found := self.fragment(position, span))]

    def padding(self) -> Iterator[slice]:
        for position, following in enumerate((*self.offsets[1:], self.size)):
            if (end := self.span(position).stop) < following:
                yield slice(end, following)
