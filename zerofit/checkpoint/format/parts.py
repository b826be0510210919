"""A tensor that was saved in tensor- or expert-parallel parts, or is wanted in them.

A part is stored as a tensor of its own, under a key such as `model/w#8x6/8/3:6`: of a tensor of shape 8x6, seen as a
matrix of 8 rows, the columns 3 to 6. So a part can be read from a full tensor, or from parts of any other size.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_KEY = re.compile(r"(.*)#(\d+(?:x\d+)*)/([1-9]\d*)/(\d+):(\d+)", re.DOTALL)


class Block(NamedTuple):
    """Some rows and columns of a matrix that is `width` wide."""

    rows: range
    columns: range
    width: int

    @property
    def start(self) -> int:
        return self.rows.start * self.width + self.columns.start

    @property
    def stop(self) -> int:
        return (self.rows.stop - 1) * self.width + self.columns.stop

    @property
    def size(self) -> int:
        return len(self.rows) * len(self.columns)


def blocks_of(start: int, stop: int, width: int) -> Iterator[Block]:
    """A range of a matrix's elements, as the end of a row, whole rows, and the start of a row."""
    while start < stop:
        row, column = divmod(start, width)
        rows = 1 if column else max((stop - start) // width, 1)
        yield (block := Block(range(row, row + rows), range(column, min(width, column + stop - start)), width))
        start += block.size


class Part(NamedTuple):
    full: str
    shape: list[int]
    rows: int
    columns: range

    @classmethod
    def named(cls, key: str) -> "Part | None":
        if not (found := _KEY.fullmatch(key)):
            return None
        return cls(found[1], list(map(int, found[2].split("x"))), int(found[3]), range(int(found[4]), int(found[5])))

    @property
    def width(self) -> int:
        """Of the full tensor."""
        return math.prod(self.shape) // self.rows

    def in_full(self, block: Block) -> Block:
        return Block(block.rows, self.columns[block.columns.start : block.columns.stop], self.width)

    def overlap(self, block: Block) -> tuple[Block, slice] | None:
        """What this part has of a block of the full tensor, and which of the block's columns that is."""
        first, last = max(block.columns.start, self.columns.start), min(block.columns.stop, self.columns.stop)
        own, offset = range(first - self.columns.start, last - self.columns.start), block.columns.start
        return (Block(block.rows, own, len(self.columns)), slice(first - offset, last - offset)) if own else None
