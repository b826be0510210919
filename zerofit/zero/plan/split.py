"""A parameter that a group of ranks splits. To the rest of this package, a rank's part is the parameter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zerofit.config.mesh import EXPERT_AXES, TENSOR_AXES, Axes


@dataclass(frozen=True)
class Split:
    """Cut along `dim` as torch.chunk does. That dimension may hold several `packs`, each of which is cut."""

    shape: tuple[int, ...]
    dim: int
    parts: int
    index: int
    """Of this rank's part."""
    packs: int = 1
    axes: Axes = TENSOR_AXES
    """Of the mesh. They name the group."""

    @property
    def group_name(self) -> str:
        return "an expert-parallel group" if self.axes == EXPERT_AXES else "a tensor-parallel group"

    @property
    def rows(self) -> int:
        """Seen as a matrix with this many rows, each part is a range of columns."""
        return math.prod(self.shape[: self.dim]) * self.packs

    def span(self, index: int) -> range:
        length = self.shape[self.dim] // self.packs
        size = math.ceil(length / self.parts)
        return range(min(index * size, length), min((index + 1) * size, length))

    def columns(self, index: int) -> slice:
        span, inner = self.span(index), math.prod(self.shape[self.dim + 1 :])
        return slice(span.start * inner, span.stop * inner)

    def shape_of(self, index: int) -> torch.Size:
        return torch.Size((*self.shape[: self.dim], len(self.span(index)) * self.packs, *self.shape[self.dim + 1 :]))

    @property
    def own_shape(self) -> torch.Size:
        return self.shape_of(self.index)

    def take(self, full: Tensor, index: int | None = None) -> Tensor:
        index = self.index if index is None else index
        return full.reshape(self.rows, -1)[:, self.columns(index)].reshape(self.shape_of(index))

    def key_of(self, key: str) -> str:
        """The name of this rank's part in a checkpoint, which says where in the tensor it lies."""
        columns = self.columns(self.index)
        return f"{key}#{'x'.join(map(str, self.shape))}/{self.rows}/{columns.start}:{columns.stop}"
