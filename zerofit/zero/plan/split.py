"""A parameter that a tensor-parallel group splits. To the rest of this package, a rank's part is the parameter."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from zerofit.comm.mesh import Mesh


@dataclass(frozen=True)
class Split:
    """Cut along `dim` as torch.chunk does. That dimension may hold several `packs`, each of which is cut."""

    shape: tuple[int, ...]
    dim: int
    parts: int
    index: int
    """Of this rank's part."""
    packs: int = 1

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

    def take(self, whole: Tensor, index: int | None = None) -> Tensor:
        index = self.index if index is None else index
        return whole.reshape(self.rows, -1)[:, self.columns(index)].reshape(self.shape_of(index))

    def key_of(self, key: str) -> str:
        """The name of this rank's part in a checkpoint, which says where in the tensor it lies."""
        columns = self.columns(self.index)
        return f"{key}#{'x'.join(map(str, self.shape))}/{self.rows}/{columns.start}:{columns.stop}"

    def scatter(self, whole: Tensor, mesh: Mesh, device: torch.device, name: str) -> Tensor:
        """The parts of rank 0's values, in its tensor-parallel group. Other ranks get zeros."""
        shape, nothing = self.shape_of(self.index), torch.empty(0, dtype=whole.dtype, device=device)
        if mesh.place.replicate or mesh.place.shard:
            return nothing.new_zeros(()).expand(shape)
        parts = [
            nothing if self.index else self.take(whole.detach(), at).flatten().to(device) for at in range(self.parts)
        ]
        return mesh.tensor.all_to_all(parts, [shape.numel()] + [0] * (self.parts - 1), f"splitting {name}")[0].view(
            shape
        )

    def join(self, part: Tensor, mesh: Mesh, name: str) -> Tensor:
        sizes = [self.shape_of(index).numel() for index in range(self.parts)]
        parts = mesh.tensor.all_to_all([part.flatten()] * self.parts, sizes, f"joining the parts of {name}")
        return torch.cat([each.view(self.rows, -1) for each in parts], dim=1).view(self.shape)
