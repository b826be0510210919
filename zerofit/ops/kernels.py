"""The kernels' interface, and the CPU's. They have a plain C interface that does not depend on torch's version."""

import ctypes
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from zerofit.ops.builder import find_or_build
from zerofit.ops.cuda_kernels import load_cuda_kernels
from zerofit.ops.quantising import Quantiser
from zerofit.ops.tables import Rule, Segment, conversion, joined, segment_tables, span_rows
from zerofit.ops.toolchain import OpUnavailable, cpu_recipe, find_cxx


class Kernels(Quantiser, Protocol):
    name: str

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """A float64 scalar, which is finite exactly if every element is."""

    def update(self, rule: Rule, segments: Iterable[Segment], scale: float) -> None:
        """One pass that multiplies the gradient by `scale`, applies the rule and writes the 16-bit copy."""


def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise OpUnavailable(f"{path} does not load ({error}). Delete it to have it built again.") from error


class CpuKernels:
    """They use as many threads as torch does, which the launcher sets to the rank's share of the cores."""

    _device = torch.device("cpu")

    def __init__(self, instruction_set: str | None = None) -> None:
        # torch has already asked the CPU and the OS what they support; py-cpuinfo takes a second to.
        recipe = cpu_recipe(instruction_set or torch.backends.cpu.get_cpu_capability().lower())
        self.name = recipe.name
        self.path = find_or_build(recipe, find_cxx)
        self._library = open_library(self.path)
        self._library.zf_sum_squares.restype = ctypes.c_double
        self._library.zf_update.restype = self._library.zf_convert.restype = None

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        table, count = joined(span_rows(tensors, self._device)), ctypes.c_int64(len(tensors))
        total = self._library.zf_sum_squares(table, count, torch.get_num_threads())
        return torch.tensor(total, dtype=torch.float64, device=self._device)

    def update(self, rule: Rule, segments: Iterable[Segment], scale: float) -> None:
        for table in segment_tables(segments, self._device):
            rows = joined(table.rows), ctypes.c_int64(len(table.rows))
            kind = rule, table.format, table.state_format
            self._library.zf_update(*kind, *rows, ctypes.c_float(scale), torch.get_num_threads())

    def quantise(self, values: Tensor, packed: Tensor) -> None:
        self._library.zf_convert(*conversion(values, packed, self._device, packs=True), torch.get_num_threads())

    def dequantise(self, packed: Tensor, values: Tensor) -> None:
        self._library.zf_convert(*conversion(values, packed, self._device, packs=False), torch.get_num_threads())


def ops_are_off() -> bool:
    return os.environ.get("ZEROFIT_OPS") == "0"


def load_kernels(device: torch.device) -> Kernels:
    """Raises OpUnavailable, with the reason, where the PyTorch fallback has to serve."""
    if ops_are_off():
        raise OpUnavailable("ZEROFIT_OPS is 0.")
    if device.type == "cpu":
        return CpuKernels()
    if torch.version.hip:
        raise OpUnavailable("There are no kernels for AMD GPUs.")
    return load_cuda_kernels(device)
