"""Writes a safetensors file a part at a time. The library's own writer needs every tensor in memory at once."""

import contextlib
import ctypes
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.errors import CheckpointError

CODES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.bool: "BOOL"},
    **{torch.uint64: "U64", torch.uint32: "U32", torch.uint16: "U16", torch.uint8: "U8", torch.complex64: "C64"},
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2"},
}
_WRITE_BACK_BYTES = 1 << 24


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: Sequence[int]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise CheckpointError(f"The checkpoint has a tensor of type {name!r}, which this torch lacks. Upgrade torch.")
    return dtype


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous CPU tensor. `numpy()` would stop a buffer from ever being resized."""
    assert tensor.is_contiguous() and tensor.device.type == "cpu"
    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B")


class TensorFile:
    """It is written from front to back, as object stores need: give it the tensors in the order of `offsets`.

    That is the order of `specs`, with the wider types first. A type that safetensors lacks is stored as its bytes.
    """

    def __init__(self, path: Path, specs: Mapping[str, Spec]) -> None:
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        starts, end = {}, 0
        for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):  # so that all are aligned
            code, shape = (CODES[spec.dtype], list(spec.shape)) if spec.dtype in CODES else ("U8", [spec.nbytes])
            starts[name], end = end, end + spec.nbytes
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": [starts[name], end]}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 16 + 8)
        self.path, self.header = path, len(text).to_bytes(8, "little") + text
        self.offsets = {name: len(self.header) + start for name, start in starts.items()}
        self.size = len(self.header) + end
        self._descriptor: int | None = None
        self._unsent = self._written = 0

    def write(self, offset: int, data: memoryview) -> None:
        if not self._written:
            self._append(memoryview(self.header))
        assert offset == self._written
        self._append(data)

    def _append(self, data: memoryview) -> None:
        self._unsent += len(data)
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
            while data:
                count = os.pwrite(self._descriptor, data, self._written)
                self._written, data = self._written + count, data[count:]
        except OSError as error:
            error.filename = str(self.path)
            raise
        if self._unsent >= _WRITE_BACK_BYTES and hasattr(os, "posix_fadvise"):
            # Starts the disk's work now and not at the sync, and keeps a large save from filling the page cache.
            os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            self._unsent = 0

    def finish(self) -> None:
        self.write(self.size, memoryview(b""))
        assert self._descriptor is not None
        os.fsync(self._descriptor)
        descriptor, self._descriptor = self._descriptor, None
        os.close(descriptor)  # a mount may upload only now, and fail

    def close(self) -> None:
        """Gives up a file that is not finished."""
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with contextlib.suppress(OSError):
                os.close(descriptor)
