"""Cuts the kernels' work into launches of csrc/cuda.cu."""

import functools
import itertools
import struct
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from zerofit.ops import nvrtc
from zerofit.ops.cuda_driver import CudaModule
from zerofit.ops.tables import Row, Rule, Segment, conversion, joined, segment_tables, span_rows
from zerofit.ops.toolchain import OpUnavailable, cuda_recipe

Launch = Callable[[str, int, int, bytes], None]
"""Takes a kernel's name, the number of blocks, the threads in each, and the argument."""

# The constants and the struct Batch of csrc/cuda.cu.
_THREADS, _BLOCK_ELEMENTS, _BATCH, _WIDTH = 256, 1 << 15, 40, 8
_BATCH_HEADER = struct.Struct(f"Pf{_BATCH + 1}i")


def _blocks_for(size: int, per_block: int = _BLOCK_ELEMENTS) -> int:
    return (size + per_block - 1) // per_block


class CudaKernels:
    """They are launched on the stream that is current at the call, and never wait for the device."""

    def __init__(self, name: str, device: torch.device, launch: Launch) -> None:
        self.name, self._device, self._launch = name, device, launch

    def _launch_batch(self, kernel: str, rows: list[Row], *, scale: float = 0, sums: int = 0) -> int:
        """Gives the number of blocks."""
        first_blocks = [0, *itertools.accumulate(_blocks_for(row.size) for row in rows)]
        unused = _BATCH - len(rows)
        header = _BATCH_HEADER.pack(sums, scale, *first_blocks, *[0] * unused)
        self._launch(kernel, first_blocks[-1], _THREADS, header + joined(rows) + bytes(unused * len(rows[0].packed)))
        return first_blocks[-1]

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        rows = [row for row in span_rows(tensors, self._device) if row.size]
        sums = torch.empty(sum(_blocks_for(row.size) for row in rows), dtype=torch.float64, device=self._device)
        address = sums.data_ptr()
        for start in range(0, len(rows), _BATCH):
            address += sums.itemsize * self._launch_batch("sum_squares", rows[start : start + _BATCH], sums=address)
        return sums.sum()

    def update(self, rule: Rule, segments: Iterable[Segment], scale: float) -> None:
        for table in segment_tables(segments, self._device, _BATCH):
            name = f"{rule.name}{table.states}_{table.state_format.name}_{table.format.name}"
            self._launch_batch(name.lower(), table.rows, scale=scale)

    def _convert(self, kernel: str, values: Tensor, packed: Tensor) -> None:
        value_format, job = conversion(values, packed, self._device, packs=kernel == "quantise")
        if blocks := _blocks_for(values.numel(), _THREADS * _WIDTH):
            self._launch(f"{kernel}_{value_format.name.lower()}", blocks, _THREADS, job)

    def quantise(self, values: Tensor, packed: Tensor) -> None:
        self._convert("quantise", values, packed)

    def dequantise(self, packed: Tensor, values: Tensor) -> None:
        self._convert("dequantise", values, packed)


def load_cuda_kernels(device: torch.device) -> CudaKernels:
    return _load(torch.empty(0, device=device).device)  # with its index, and with CUDA started


@functools.cache  # a module stays in its context for good
def _load(device: torch.device) -> CudaKernels:
    recipe = cuda_recipe(*torch.cuda.get_device_capability(device))
    cubin = nvrtc.find_or_build(recipe)
    try:
        kernels = CudaKernels(recipe.name, device, CudaModule(cubin, device).launch)
        # The driver loads a kernel at its first use, and only then finds that it does not suit it.
        kernels.sum_squares([torch.ones(1, dtype=torch.float32, device=device)])
    except RuntimeError as error:
        raise OpUnavailable(
            f"The CUDA kernels do not run: {error} Delete {cubin} to have it built again, and check that "
            "cuda-bindings is for the same CUDA as torch."
        ) from error
    return kernels
