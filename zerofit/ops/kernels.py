"""Calls into the compiled kernels, through a plain C interface that does not depend on torch's version."""

import ctypes
import os
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from zerofit.ops.builder import find_or_build
from zerofit.ops.quantising import BLOCK, Quantiser, packed_bytes
from zerofit.ops.toolchain import OpUnavailable, cpu_recipe, cuda_recipe, find_cxx, find_nvcc

# The enums and structs of csrc/common.h.
_FORMATS = {None: 0, torch.bfloat16: 1, torch.float16: 2}
_SPAN = struct.Struct("Pq")
_SEGMENT = struct.Struct("5Pq10f")
_CONVERSION = struct.Struct("2P2q")


class Rule(IntEnum):
    ADAM = 0
    SGD = 1
    LION = 2
    ADAGRAD = 3


@dataclass(frozen=True, slots=True)
class Segment:
    """Equally long fp32 tensors to update together, and the 16-bit copy of `master` if there is one."""

    master: Tensor
    gradient: Tensor
    state: tuple[Tensor, ...]
    copy: Tensor | None
    coefficients: tuple[float, ...]


class Kernels(Quantiser, Protocol):
    name: str

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        """A float64 scalar, which is finite exactly if every element is."""

    def update(self, rule: Rule, segments: Sequence[Segment], scale: float) -> None:
        """One pass that multiplies the gradient by `scale`, applies the rule and writes the 16-bit copy."""


def _address(tensor: Tensor, size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> int:
    # The kernels trust these pointers, so a mismatch must stop here and not corrupt memory.
    if (tensor.dtype, tensor.numel(), tensor.device) != (dtype, size, device) or not tensor.is_contiguous():
        raise ValueError(
            f"The kernel needs {size} contiguous {dtype} values on {device}, "
            f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()


def span_table(tensors: Sequence[Tensor], device: torch.device) -> bytes:
    return b"".join(_SPAN.pack(_address(tensor, tensor.numel(), device), tensor.numel()) for tensor in tensors)


def segment_tables(segments: Sequence[Segment], device: torch.device) -> Iterator[tuple[int, bytes, int]]:
    """The format, table and length for each batch of segments that one call can take."""
    batches: dict[tuple[int, int], list[bytes]] = defaultdict(list)
    for segment in segments:
        size, copy = segment.master.numel(), segment.copy
        if not size:
            continue
        floats = [_address(tensor, size, device) for tensor in (segment.master, segment.gradient, *segment.state)]
        row = _SEGMENT.pack(
            *(*floats, 0, 0)[:4],
            0 if copy is None else _address(copy, size, device, copy.dtype),
            size,
            *(*segment.coefficients, *[0.0] * 10)[:10],
        )
        batches[_FORMATS[None if copy is None else copy.dtype], len(segment.state)].append(row)
    for (copy_format, _), rows in batches.items():
        yield copy_format, b"".join(rows), len(rows)


def conversion(values: Tensor, packed: Tensor, device: torch.device, *, packs: bool) -> tuple[int, bytes]:
    """The format and the job, for csrc/blocks.h."""
    size = values.numel()
    parts = 1 if packs else max(packed.numel() // max(packed_bytes(size), 1), 1)
    if size % BLOCK or (values.dtype is not torch.float32 and values.dtype not in _FORMATS):
        raise ValueError(f"The kernel needs whole blocks of {BLOCK} floats, but got {size} of {values.dtype}.")
    addresses = (
        _address(values, size, device, values.dtype),
        _address(packed, parts * packed_bytes(size), device, torch.uint8),
    )
    return _FORMATS.get(values.dtype, 0), _CONVERSION.pack(*addresses, size // BLOCK, 0 if packs else parts)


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
        table, count = span_table(tensors, self._device), ctypes.c_int64(len(tensors))
        total = self._library.zf_sum_squares(table, count, torch.get_num_threads())
        return torch.tensor(total, dtype=torch.float64, device=self._device)

    def update(self, rule: Rule, segments: Sequence[Segment], scale: float) -> None:
        for copy_format, table, count in segment_tables(segments, self._device):
            self._library.zf_update(
                int(rule), copy_format, table, ctypes.c_int64(count), ctypes.c_float(scale), torch.get_num_threads()
            )

    def quantise(self, values: Tensor, packed: Tensor) -> None:
        self._library.zf_convert(*conversion(values, packed, self._device, packs=True), torch.get_num_threads())

    def dequantise(self, packed: Tensor, values: Tensor) -> None:
        self._library.zf_convert(*conversion(values, packed, self._device, packs=False), torch.get_num_threads())


class CudaKernels:
    """They are launched on the stream that is current at the call, and never wait for the device."""

    def __init__(self, name: str, path: Path, device: torch.device, stream: Callable[[], tuple[int, int]]) -> None:
        """`stream` gives the device's index and the current stream's handle."""
        self.name, self._device, self._stream = name, device, stream
        self._library = open_library(path)
        self._library.zf_count_sums.restype = ctypes.c_int64
        self._library.zf_sum_squares.restype = self._library.zf_update.restype = ctypes.c_char_p
        self._library.zf_convert.restype = ctypes.c_char_p
        self._try_out()

    @classmethod
    def for_device(cls, device: torch.device) -> "CudaKernels":
        device = torch.empty(0, device=device).device  # with its index
        recipe = cuda_recipe(*torch.cuda.get_device_capability(device))
        path = find_or_build(recipe, find_nvcc)
        return cls(recipe.name, path, device, lambda: (device.index, torch.cuda.current_stream(device).cuda_stream))

    def _try_out(self) -> None:
        """A toolkit that is too new for the driver builds and loads, and fails only at the first launch."""
        values = torch.full((3,), 2.0, dtype=torch.float32, device=self._device)
        try:
            self.update(Rule.SGD, [Segment(values, torch.ones_like(values), (), None, (1, 0, 0, 0, 1, 0))], 4.0)
            problem = None if self.sum_squares([values]).item() == 12 else "They gave a wrong result."
        except RuntimeError as error:
            problem = str(error)
        if problem:
            raise OpUnavailable(
                f"The CUDA kernels do not run. {problem} Set CUDA_HOME to a toolkit that the driver supports."
            )

    def _launch(self, function: Callable[..., bytes | None], *arguments: object) -> None:
        index, stream = self._stream()
        if error := function(*arguments, index, ctypes.c_void_p(stream)):
            raise RuntimeError(f"CUDA error in a zerofit kernel: {error.decode()}.")

    def sum_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        table, count = span_table(tensors, self._device), ctypes.c_int64(len(tensors))
        sums = torch.empty(self._library.zf_count_sums(table, count), dtype=torch.float64, device=self._device)
        self._launch(self._library.zf_sum_squares, table, count, ctypes.c_void_p(sums.data_ptr()))
        return sums.sum()

    def update(self, rule: Rule, segments: Sequence[Segment], scale: float) -> None:
        for copy_format, table, count in segment_tables(segments, self._device):
            arguments = int(rule), copy_format, table, ctypes.c_int64(count), ctypes.c_float(scale)
            self._launch(self._library.zf_update, *arguments)

    def quantise(self, values: Tensor, packed: Tensor) -> None:
        self._launch(self._library.zf_convert, *conversion(values, packed, self._device, packs=True))

    def dequantise(self, packed: Tensor, values: Tensor) -> None:
        self._launch(self._library.zf_convert, *conversion(values, packed, self._device, packs=False))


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
    return CudaKernels.for_device(device)
