"""The kernels' work in PyTorch operations, for machines without a compiler and for types other than fp32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zerofit import torch_internals

# torch sums a CPU tensor's squares in a few fp32 lanes, which loses digits on long ones.
_CPU_NORM_CHUNK = 1 << 16


def sum_squares(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    if device.type == "cpu":
        tensors = [chunk for tensor in tensors for chunk in tensor.split(_CPU_NORM_CHUNK)]
    if not tensors:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(torch_internals.norms(list(tensors))).double().square().sum()


def adopt_written_weights(master: Tensor, copy: Tensor) -> None:
    """A compute weight that is not the rounding of its master was written by the user, and wins."""
    torch.where(master.to(copy.dtype) == copy, master, copy, out=master)
