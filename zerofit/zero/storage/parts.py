"""Moves the parts of a parameter that a group of ranks splits."""

import torch
from torch import Tensor

from zerofit.comm.mesh import Mesh
from zerofit.zero.plan.split import Split


def scatter_parts(split: Split, full: Tensor, mesh: Mesh, device: torch.device, name: str) -> Tensor:
    """The parts of the values of a stage's first rank, in its group. Other ranks get zeros."""
    shape, nothing = split.own_shape, torch.empty(0, dtype=full.dtype, device=device)
    if not mesh.is_original(split.axes):
        return nothing.new_zeros(()).expand(shape)
    if split.index == 0:
        parts = [split.take(full.detach(), index).flatten().to(device) for index in range(split.parts)]
    else:
        parts = [nothing] * split.parts
    only_from_first = [shape.numel()] + [0] * (split.parts - 1)
    return mesh.group(split.axes).all_to_all(parts, only_from_first, f"splitting {name}")[0].view(shape)


def join_parts(split: Split, part: Tensor, mesh: Mesh, name: str) -> Tensor:
    sizes = [split.shape_of(index).numel() for index in range(split.parts)]
    parts = mesh.group(split.axes).all_to_all([part.flatten()] * split.parts, sizes, f"joining the parts of {name}")
    return torch.cat([each.view(split.rows, -1) for each in parts], dim=1).view(split.shape)
