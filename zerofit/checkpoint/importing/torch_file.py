"""Reads what `torch.save` wrote, and leaves the tensors in the file until a range of one is asked for.

`torch.load` cannot do that safely: it either runs a pickle's code, or refuses the classes in DeepSpeed's files. And
the pages of a file that it maps stay in the process's memory.
"""

import functools
import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from zerofit.checkpoint.format.tensor_file import bytes_of
from zerofit.checkpoint.importing.pickles import PERSISTENT, Builders, Call, Foreign, read_pickle
from zerofit.errors import CheckpointError, summarize

_STORAGE_TYPES = {
    **{"Double": torch.float64, "Float": torch.float32, "Half": torch.float16, "BFloat16": torch.bfloat16},
    **{"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8, "Byte": torch.uint8},
    **{"Bool": torch.bool, "ComplexFloat": torch.complex64, "ComplexDouble": torch.complex128, "Untyped": torch.uint8},
}
_ZIP_START = b"PK\x03\x04"
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")  # it ends with the lengths of the name and of the padding
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_BLOCK_BYTES = 1 << 20


def _damaged(path: Path, reason: str) -> CheckpointError:
    return CheckpointError(f"{path} is damaged or cut short ({reason}). Copy it again, or import an earlier save.")


@dataclass(eq=False)
class Storage:
    """The bytes in a file that some tensors view."""

    path: Path
    dtype: torch.dtype
    nbytes: int
    offset: int = -1
    unchecked_crc: int = 0
    """0 once it has been checked, or if the file has none."""

    def read_into(self, start: int, target: Tensor) -> None:
        with self.path.open("rb") as file:
            if self.unchecked_crc:
                self._check_crc(file)
            file.seek(self.offset + start)
            if start + target.nbytes > self.nbytes or file.readinto(bytes_of(target)) != target.nbytes:
                raise _damaged(self.path, "a tensor ends early")

    def _check_crc(self, file: BinaryIO) -> None:
        """Or damage would get a checksum of ours, and pass for sound ever after."""
        file.seek(self.offset)
        crc = 0
        for done in range(0, self.nbytes, _BLOCK_BYTES):
            crc = zlib.crc32(file.read(min(_BLOCK_BYTES, self.nbytes - done)), crc)
        if crc != self.unchecked_crc:
            raise _damaged(self.path, "a tensor's checksum does not match")
        self.unchecked_crc = 0


@dataclass(frozen=True)
class SavedTensor:
    """Two are equal if they were the same view of the same memory."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def read_into(self, start: int, target: Tensor) -> None:
        """Fills a flat tensor of its dtype with the elements from `start` on, in row-major order."""
        if torch.empty_strided(self.shape, self.stride, device="meta").is_contiguous():
            self.storage.read_into((self.offset + start) * self.dtype.itemsize, target)
        else:
            target.copy_(_in_row_major_order(self)[start : start + len(target)])

    def load(self) -> Tensor:
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(0, values.view(-1))
        return values


@functools.lru_cache(maxsize=1)  # its ranges are asked for one after another
def _in_row_major_order(saved: SavedTensor) -> Tensor:
    span = 1 + sum((length - 1) * step for length, step in zip(saved.shape, saved.stride, strict=True))
    memory = torch.empty(span, dtype=saved.dtype, device="cpu")
    saved.storage.read_into(saved.offset * saved.dtype.itemsize, memory)
    return memory.as_strided(saved.shape, saved.stride).reshape(-1)


def _tensor(storage: Any, offset: int, shape: Any, stride: Any, *rest: Any) -> SavedTensor | Foreign:
    if not isinstance(storage, Storage):
        return Foreign("torch.Tensor")
    dtype = next((value for value in rest if isinstance(value, torch.dtype)), storage.dtype)
    return SavedTensor(storage, offset, tuple(shape), tuple(stride), dtype)


def _tensor_with_attributes(call: Call) -> SavedTensor | Foreign:
    rebuild, cls, args, _attributes = call.args
    if cls.name == "torch.Tensor" and rebuild.name.startswith("torch._utils._rebuild_tensor_v"):
        return _tensor(*args)
    return Foreign(cls.name)


def _builders(path: Path, storages: dict[str, Storage]) -> Builders:
    """`storages` gets those that the pickle refers to, by their keys."""

    def storage(call: Call) -> Storage | Foreign:
        _, cls, key, _device, size, *_ = call.args
        dtype = _STORAGE_TYPES.get(cls.name.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None:
            return Foreign(cls.name)
        return storages.setdefault(key, Storage(path, dtype, size * dtype.itemsize))

    return {
        PERSISTENT: storage,
        "torch._utils._rebuild_tensor_v2": lambda call: _tensor(*call.args),
        "torch._utils._rebuild_tensor_v3": lambda call: _tensor(*call.args),
        "torch._utils._rebuild_parameter": lambda call: call.args[0],
        "torch._utils._rebuild_parameter_with_state": lambda call: call.args[0],
        "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    }


def _read_zip(path: Path, file: BinaryIO) -> Any:
    storages: dict[str, Storage] = {}
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise ValueError("it has been compressed")

    def locate(storage: Storage, name: str) -> Storage:
        entry = entries[name]
        file.seek(entry.header_offset)
        lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
        storage.offset, storage.nbytes, storage.unchecked_crc = file.tell() + sum(lengths), entry.file_size, entry.CRC
        return storage

    def contents(name: str) -> bytes:
        storage = locate(Storage(path, torch.uint8, 0), name)
        return bytes(bytes_of(SavedTensor(storage, 0, (storage.nbytes,), (1,), torch.uint8).load()))

    if "byteorder" in entries and contents("byteorder") != b"little":
        raise CheckpointError(f"{path} was saved on a big-endian machine, which zerofit cannot import.")
    value = read_pickle(io.BytesIO(contents("data.pkl")), _builders(path, storages))
    for key, storage in storages.items():
        locate(storage, f"data/{key}")
    return value


def _read_legacy(path: Path, file: BinaryIO) -> Any:
    """Five pickles, and then each storage after its length. `"checkpoint_serialization": false` asks for it."""
    storages: dict[str, Storage] = {}
    if read_pickle(file) != _LEGACY_MAGIC_NUMBER:
        raise ValueError("torch.save did not write it")
    _version, _machine = read_pickle(file), read_pickle(file)
    value = read_pickle(file, _builders(path, storages))
    keys, end = read_pickle(file), file.tell()
    for key in keys:
        storages[key].offset = end + 8
        end += 8 + storages[key].nbytes
    if end > path.stat().st_size:
        raise ValueError("a tensor ends early")
    return value


def read_torch_file(path: Path) -> Any:
    """Its tensors are `SavedTensor`s, and objects of unknown classes are `Foreign`."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_START)) == _ZIP_START
        file.seek(0)
        try:
            return _read_zip(path, file) if is_zip else _read_legacy(path, file)
        except CheckpointError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise _damaged(path, summarize(error)) from None
