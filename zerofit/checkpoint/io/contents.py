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
from zerofit.zero.state.windows import Array, Run, Windows
from zerofit.zero.storage.stores import Stored, Tiers

# Small enough to stay in the cache between being hashed and being written.
_BLOCK_BYTES = 1 << 20


def _piece_name(run: Run) -> str:
    return f"{run.key}[{run.start}:{run.stop}]"


class Contents:
    def __init__(self, rank: int, tiers: Tiers) -> None:
        self._rank, self._tiers = rank, tiers
        self._arrays: list[Array] = []
        self._specs: dict[str, Spec] = {}
        self._unnamed = 0

    def add(self, array: Array) -> None:
        self._arrays.append(array)
        self._specs |= {run.key: Spec(array.store.dtype, run.shape) for run in array.runs}

    def add_whole(self, key: str, value: Tensor | Stored) -> str:
        if isinstance(value, Stored):
            self.add(Array(value.store, [Run(key, tuple(value.shape), 0, slice(0, value.store.size))]))
        else:
            self.add(Array.of_tensor(key, value, self._tiers))
        return key

    def encode(self, value: Any, where: str) -> Any:
        """As JSON. The tensors in it go into this shard."""

        def keep(tensor: Tensor | Stored) -> str:
            self._unnamed += 1
            return self.add_whole(f"rank{self._rank}/{self._unnamed}", tensor)

        return encode(value, where, keep, (Stored,))

    def add_record(self, record: dict[str, Any]) -> None:
        text = json.dumps({name: self.encode(value, name) for name, value in record.items()})
        self.add_whole(record_key(self._rank), torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

    def lies_on_disk(self) -> bool:
        return any(array.store.tier == "disk" for array in self._arrays)

    def file_at(self, path: Path) -> "ShardFile":
        parts = ((array, part) for array in self._arrays for _, parts in array.windows() for part in parts)
        specs = {_piece_name(part): Spec(array.store.dtype, [part.stop - part.start]) for array, part in parts}
        tensors = {
            key: {"dtype": dtype_name(dtype), "shape": shape, "pieces": []}
            for key, (dtype, shape) in self._specs.items()
        }
        return ShardFile(self._rank, TensorFile(path, specs), tensors)

    def stream(self) -> Iterator[tuple[Run, Tensor]]:
        windows = Windows(self._tiers)
        for array in self._arrays:
            yield from windows.read(array)

    def copy_for(self, shard: "ShardFile") -> list[tuple[Run, Tensor]]:
        """In host memory, where training does not change it."""
        memory, copies = allocate(shard.file.size, torch.uint8, CPU), []
        for part, values in self.stream():
            offset = shard.file.offsets[_piece_name(part)]
            copies.append((part, memory[offset : offset + values.nbytes].view(values.dtype).copy_(values)))
        return copies


@dataclass
class ShardFile:
    rank: int
    file: TensorFile
    tensors: dict[str, dict[str, Any]]

    def write(self, part: Run, values: Tensor) -> None:
        offset, data, checksum = self.file.offsets[_piece_name(part)], bytes_of(values), xxhash.xxh3_64()
        for done in range(0, len(data), _BLOCK_BYTES):
            checksum.update(block := data[done : done + _BLOCK_BYTES])
            self.file.write(offset + done, block)
        self.tensors[part.key]["pieces"].append([self.rank, part.start, part.stop, offset, checksum.hexdigest()])

    def finish(self) -> dict[str, Any]:
        """Syncs the file. Gives this rank's part of the manifest."""
        file = self.file
        file.finish()
        header = {"header_size": len(file.header), "header_checksum": xxhash.xxh3_64_hexdigest(file.header)}
        return {"shard": {"name": file.path.name, "size": file.size, **header}, "tensors": self.tensors}
