"""What one rank writes into its shard."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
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


def record_bytes(record: dict[str, Any], encode: Callable[[Any, str], Any]) -> Tensor:
    text = json.dumps({name: encode(value, name) for name, value in record.items()})
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)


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
        self.add_tensor(record_key(self._rank), record_bytes(record, self.encode))

    def lies_on_disk(self) -> bool:
        return any(keyed.store.tier == "disk" for keyed in self._stores)

    def file_at(self, path: Path) -> "ShardFile":
        pieces = (part for keyed in self._stores for _, parts in keyed.windows() for part in parts)
        return ShardFile(self._rank, path, self._specs, pieces)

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


class ShardFile:
    """It holds these pieces of the tensors in `specs`. `tensors` is what the manifest says of them."""

    def __init__(self, rank: int, path: Path, specs: Mapping[str, Spec], pieces: Iterable[Extent]) -> None:
        self.rank = rank
        self.file = TensorFile(path, {piece_name(p): Spec(specs[p.key].dtype, [p.stop - p.start]) for p in pieces})
        self.tensors: dict[str, dict[str, Any]] = {
            key: {"dtype": dtype_name(dtype), "shape": shape, "pieces": []} for key, (dtype, shape) in specs.items()
        }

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
