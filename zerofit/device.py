"""Memory for state that lives as long as the engine."""

import contextlib
import mmap

import torch
from torch import Tensor

_LARGE_BYTES = 1 << 20


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised. On the CPU a large buffer gets a mapping of its own, in huge pages where the kernel has them.

    In malloc's heap it would lie between activations, whose holes could then be neither joined nor given back.
    """
    if device.type != "cpu" or size * dtype.itemsize < _LARGE_BYTES:
        return torch.empty(size, dtype=dtype, device=device)
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype)


def lasting_copy(values: Tensor, dtype: torch.dtype) -> Tensor:
    return allocate(values.numel(), dtype, values.device).copy_(values)
