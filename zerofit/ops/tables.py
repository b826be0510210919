"""What the kernels are given: the enums and structs of csrc/common.h, packed from tensors."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.ops.quantising import BLOCK, packed_bytes

_SPAN = struct.Struct("Pq")
_SEGMENT = struct.Struct("5Pq10fI4x")
_CONVERSION = struct.Struct("2P2q")


class Format(IntEnum):
    FP32 = 0
    BF16 = 1
    FP16 = 2


_FORMATS = {torch.float32: Format.FP32, torch.bfloat16: Format.BF16, torch.float16: Format.FP16}


class Rule(IntEnum):
    ADAM = 0
    SGD = 1
    LION = 2
    ADAGRAD = 3


@dataclass(slots=True)
class Segment:
    """Equally long fp32 tensors to update together, and the 16-bit copy of `master` if there is one.

    With a `seed` the state is in bf16, and is rounded stochastically: element i by the noise of `seed + i`."""

    master: Tensor
    gradient: Tensor
    state: tuple[Tensor, ...]
    copy: Tensor | None
    coefficients: tuple[float, ...]
    seed: int | None = None


class Row(NamedTuple):
    """One struct of a table, and the number of elements that it stands for."""

    packed: bytes
    size: int


class SegmentTable(NamedTuple):
    """Segments that one call can take."""

    format: Format
    states: int
    state_format: Format
    rows: list[Row]


def _address(tensor: Tensor, size: int, device: torch.device, dtype: torch.dtype = torch.float32) -> int:
    # The kernels trust these pointers, so a mismatch must stop here and not corrupt memory.
    if tensor.dtype is not dtype or tensor.numel() != size or tensor.device != device or not tensor.is_contiguous():
        raise ValueError(
            f"The kernel needs {size} contiguous {dtype} values on {device}, "
            f"but got {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}."
        )
    return tensor.data_ptr()


def span_rows(tensors: Sequence[Tensor], device: torch.device) -> list[Row]:
    return [Row(_SPAN.pack(_address(each, each.numel(), device), each.numel()), each.numel()) for each in tensors]


def _state_dtype(segment: Segment) -> torch.dtype:
    return torch.float32 if segment.seed is None else torch.bfloat16


def _segment_row(segment: Segment, device: torch.device) -> Row:
    size, copy = segment.master.numel(), segment.copy
    states = [_address(tensor, size, device, _state_dtype(segment)) for tensor in segment.state]
    packed = _SEGMENT.pack(
        _address(segment.master, size, device),
        _address(segment.gradient, size, device),
        *(*states, 0, 0)[:2],
        0 if copy is None else _address(copy, size, device, copy.dtype),
        size,
        *(*segment.coefficients, *[0.0] * 10)[:10],
        (segment.seed or 0) % 2**32,
    )
    return Row(packed, size)


def segment_tables(
    segments: Iterable[Segment], device: torch.device, most_rows: int | None = None
) -> Iterator[SegmentTable]:
    """A full table comes at once, so that a GPU can work on it while the next segments are being made."""
    waiting: dict[tuple[Format, int, Format], list[Row]] = defaultdict(list)
    for segment in segments:
        if not segment.master.numel():
            continue
        copy_format = Format.FP32 if segment.copy is None else _FORMATS[segment.copy.dtype]
        kind = copy_format, len(segment.state), _FORMATS[_state_dtype(segment)]
        waiting[kind].append(_segment_row(segment, device))
        if len(waiting[kind]) == most_rows:
            yield SegmentTable(*kind, waiting.pop(kind))
    for kind, rows in waiting.items():
        yield SegmentTable(*kind, rows)


def joined(rows: Iterable[Row]) -> bytes:
    return b"".join(row.packed for row in rows)


def conversion(values: Tensor, packed: Tensor, device: torch.device, *, packs: bool) -> tuple[Format, bytes]:
    """The format and the job, for csrc/blocks.h."""
    size = values.numel()
    parts = 1 if packs else max(packed.numel() // max(packed_bytes(size), 1), 1)
    if size % BLOCK or values.dtype not in _FORMATS:
        raise ValueError(f"The kernel needs whole blocks of {BLOCK} floats, but got {size} of {values.dtype}.")
    addresses = (
        _address(values, size, device, values.dtype),
        _address(packed, parts * packed_bytes(size), device, torch.uint8),
    )
    return _FORMATS[values.dtype], _CONVERSION.pack(*addresses, size // BLOCK, 0 if packs else parts)
