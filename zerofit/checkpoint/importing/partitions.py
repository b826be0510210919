"""Where each parameter lies in the ranks' partitions.

With a parameter `a` of 3 elements, `b` of 4, and 2 ranks, a flat is cut like this. A dot is padding.

    stages 1 and 2    rank 0: a0 a1 a2 b0    rank 1: b1 b2 b3 .     the flat as a whole
    stage 3           rank 0: a0 a1 b0 b1    rank 1: a2 .  b2 b3    each parameter by itself
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.importing.source import Source
from zerofit.checkpoint.importing.torch_file import SavedTensor
from zerofit.checkpoint.state.inventory import portable
from zerofit.errors import CheckpointError

Shape = tuple[int, ...]


class Fragment(NamedTuple):
    """Consecutive elements of a saved tensor."""

    tensor: SavedTensor
    start: int
    size: int


@dataclass(frozen=True)
class Joined:
    """A full tensor, as the fragments that make it up. It holds no values."""

    dtype: torch.dtype
    shape: Shape
    fragments: list[Fragment]

    @classmethod
    def whole(cls, tensor: SavedTensor) -> "Joined":
        return cls(tensor.dtype, tensor.shape, [Fragment(tensor, 0, tensor.size)])

    @classmethod
    def from_range(cls, partitions: Sequence[SavedTensor], start: int, shape: Shape) -> "Joined":
        """From the partitions laid end to end."""
        whole = [Fragment(partition, 0, partition.size) for partition in partitions]
        return cls(partitions[0].dtype, shape, _range_of(whole, start, math.prod(shape)))

    @classmethod
    def from_each(cls, partitions: Sequence[SavedTensor], start: int, shape: Shape) -> "Joined":
        """From an equal share at `start` in each partition."""
        shares = [Fragment(partition, start, share_of(shape, len(partitions))) for partition in partitions]
        return cls(partitions[0].dtype, shape, _range_of(shares, 0, math.prod(shape)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_into(self, start: int, target: Tensor) -> None:
        fragments = _range_of(self.fragments, start, len(target))
        for fragment, part in zip(fragments, target.split([each.size for each in fragments]), strict=True):
            fragment.tensor.read_into(fragment.start, part)


def _range_of(fragments: Sequence[Fragment], start: int, size: int) -> list[Fragment]:
    found = []
    for fragment in fragments:
        first, last = max(start, 0), min(start + size, fragment.size)
        if first < last:
            found.append(Fragment(fragment.tensor, fragment.start + first, last - first))
        start -= fragment.size
    return found


def share_of(shape: Shape, ranks: int) -> int:
    """At stage 3, how many elements of a parameter each rank has, with the padding."""
    return -(-math.prod(shape) // ranks)


@dataclass(frozen=True)
class Flat:
    shapes: dict[str, Shape]
    """By name, in the order in which the parameters lie."""
    gaps: list[int]
    """The padding after each, which `parameter_alignment` asks for."""
    masters: list[SavedTensor]
    """By rank."""
    is_cut_by_parameter: bool

    def _lengths(self) -> list[int]:
        if self.is_cut_by_parameter:
            return [share_of(shape, len(self.masters)) for shape in self.shapes.values()]
        return [math.prod(shape) + gap for shape, gap in zip(self.shapes.values(), self.gaps, strict=True)]

    def is_covered_by(self, partitions: Sequence[object]) -> bool:
        """Whether these, by rank, hold one floating-point value for each weight."""
        tensors = [each for each in partitions if isinstance(each, SavedTensor) and len(each.shape) == 1]
        dtypes = {tensor.dtype for tensor in tensors}
        if len(tensors) != len(self.masters) or len(dtypes) > 1 or not dtypes.pop().is_floating_point:
            return False
        length = sum(self._lengths())
        if self.is_cut_by_parameter:
            return all(tensor.size == length for tensor in tensors)
        # A flat is padded to an even length on each rank. Some of what is saved keeps that padding.
        return 0 <= sum(tensor.size for tensor in tensors) - length < 2 * len(tensors)

    def cut(self, partitions: Sequence[SavedTensor]) -> dict[str, Joined]:
        """Each parameter's part of the master weights, or of one kind of the optimizer's state."""
        join = Joined.from_each if self.is_cut_by_parameter else Joined.from_range
        parts, start = {}, 0
        for (name, shape), length in zip(self.shapes.items(), self._lengths(), strict=True):
            parts[name] = join(partitions, start, shape)
            start += length
        return parts


def flats_of(source: Source) -> list[Flat]:
    if not source.optimizers:
        return []
    key = "fp32_flat_groups" if source.shards_weights else "single_partition_of_fp32_groups"
    gaps = source.optimizers[0].get("param_alignment_paddings")
    flats = []
    for index, saved_shapes in enumerate(source.model["param_shapes"]):
        shapes = {portable(name): tuple(shape) for name, shape in saved_shapes.items()}
        masters = [optimizer[key][index] for optimizer in source.optimizers]
        flat = Flat(shapes, gaps[index] if gaps else [0] * len(shapes), masters, source.shards_weights)
        if not flat.is_covered_by(masters):
            raise CheckpointError(
                f"The master weights in {source.folder} do not have the size of the parameters that its model file "
                f"lists, from {next(iter(shapes), 'none')} on. Check that all its files are of one save."
            )
        flats.append(flat)
    return flats
