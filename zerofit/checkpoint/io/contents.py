"""What one rank writes into its shard."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from zerofit.checkpoint.format.encoding import encode
from zerofit.checkpoint.format.tensor_file import Spec, TensorFile, bytes_of, dtype_name
from zerofit.checkpoint.io.reader import record_key
from zerofit.device import CPU, allocate
from zerofit.zero.state.windows import Extent, KeyedStore, Windows
from zerofit.zero.storage.stores import Stored, Tiers

# Small enough to stay in the cache between being hashed and being written.
_BLOCK_BYTES = 1 << 20


def piece_name(extent: Extent) -> str:
    return f"{extent.key}[{extent.start}:{extent.stop}]"


class Contents:
    def __init__(self, rank: int, tiers: Tiers) -> None:
        self._rank, self._tiers = rank, tiers
        self._stores: list[KeyedStore] = []
        self._specs: dict[str, Spec] = {}
        self._unnamed = 0

    def add(self, keyed: KeyedStore) -> None:
        self._stores.append(keyed)
        self._specs |= {extent.key: Spec(keyed.store.dtype, extent.shape) for extent in keyed.extents}

    def add_tensor(self, key: str, value: Tensor | Stored) -> str:
        if isinstance(value, Stored):
            self.add(KeyedStore(value.store, [Extent(key, tuple(value.shape), 0, slice(0, value.store.size))]))
        else:
            self.add(KeyedStore.of_tensor(key, value, self._tiers))
        return key

    def encode(self, value: Any, where: str, owner: type | None = None) -> Any:
        """As JSON. The tensors in it go into this shard."""

        def keep(tensor: Tensor | Stored) -> str:
            self._unnamed += 1
            return self.add_tensor(f"rank{self._rank}/{self._unnamed}", tensor)

        return encode(value, where, keep, (Stored,), owner)

    def add_record(self, record: dict[str, Any]) -> None:
        text = json.dumps({name: self.encode(value, name) for name, value in record.items()})
        self.add_tensor(record_key(self._rank), torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def lies_on_disk(self) -> bool:
        return any(keyed.store.tier == "disk" for keyed in self._stores)

    def file_at(self, path: Path) -> "ShardFile":
        parts = ((keyed, part) for keyed in self._stores for _, parts in keyed.windows() for part in parts)
        specs = {piece_name(part): Spec(keyed.store.dtype, [part.stop - part.start]) for keyed, part in parts}
        tensors = {
            key: {"dtype": dtype_name(dtype), "shape": shape, "pieces": []}
            for key, (dtype, shape) in self._specs.items()
        }
        return ShardFile(self._rank, TensorFile(path, specs), tensors)

    def stream(self) -> Iterator[tuple[Extent, Tensor]]:
        windows = Windows(self._tiers)
        for keyed in sorted(self._stores, key=lambda keyed: -keyed.store.dtype.itemsize):  # as they lie in the file
            yield from windows.read(keyed)

    def copy_for(self, shard: "ShardFile") -> list[tuple[Extent, Tensor]]:
        """In host memory, where training does not change it."""
        memory, copies = allocate(shard.file.size, torch.uint8, CPU), []
        for part, values in self.stream():
            offset = shard.file.offsets[piece_name(part)]
            copies.append((part, memory[offset : offset + values.nbytes].view(values.dtype).copy_(values)))
        return copies


@dataclass
class ShardFile:
    rank: int
    file: TensorFile
    tensors: dict[str, dict[str, Any]]

    def write(self, part: Extent, values: Tensor) -> None:
        offset, data, checksum = self.file.offsets[piece_name(part)], bytes_of(values), xxhash.xxh3_64()
        for done in range(0, len(data), _BLOCK_BYTES):
            checksum.update(block := data[done : done + _BLOCK_BYTES])
            self.file.write(offset + done, block)
        self.tensors[part.key]["pieces"].append([self.rank, part.start, part.stop, offset, checksum.hexdigest()])

    def finish(self) -> dict[str, Any]:
        """Syncs the file. Gives its entry in the manifest."""
        file = self.file
        file.finish()
        header = {"header_size": len(file.header), "header_checksum": xxhash.xxh3_64_hexdigest(file.header)}
        return {"name": file.path.name, "size": file.size, **header}
