"""Reads ranges of a checkpoint's tensors, and checks them against their checksums."""

import contextlib
import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from io import FileIO
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format import manifest as manifests
from zerofit.checkpoint.format.encoding import decode
from zerofit.checkpoint.format.manifest import MANIFEST, Damaged, Manifest, Piece, StoredTensor
from zerofit.checkpoint.format.parts import Block, Part, blocks_of
from zerofit.checkpoint.format.tensor_file import bytes_of, dtype_named
from zerofit.errors import CheckpointError
from zerofit.zero.plan.split import Split
from zerofit.zero.state.windows import Extent

# Small enough to stay in the cache between being read and being hashed.
_BLOCK_BYTES = 1 << 19
_MOST_OPEN_SHARDS = 128


def record_key(rank: int) -> str:
    return f"rank{rank}/record"


class Reader:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest = folder, manifest
        self._sound_pieces: set[Piece] = set()
        self._sound_shards: set[int] = set()
        self._block = memoryview(bytearray(_BLOCK_BYTES))
        self._open_shards: dict[int, FileIO] | None = None

    @contextlib.contextmanager
    def keeping_shards_open(self) -> Iterator[None]:
        """A shard that has been opened can then be read to the end, even if another job's save removes it."""
        files: dict[int, FileIO] = {}
        self._open_shards = files
        try:
            yield
        finally:
            self._open_shards = None
            for file in files.values():
                file.close()

    def entry(self, key: str) -> StoredTensor:
        if key not in self.manifest.tensors:
            raise Damaged(f"{self.folder / MANIFEST} is damaged: it lacks the tensor {key}.")
        return self.manifest.tensors[key]

    def _sources(self, key: str, start: int, stop: int) -> list[tuple[str, Block, slice, slice]] | None:
        """None if `key` has pieces. Else blocks of other tensors, each with its rows in the range, and its columns."""
        stored, wanted = self.manifest.tensors.get(key), Part.named(key)
        saved = {name: part for name in (stored.parts if stored else ()) if (part := Part.named(name))}
        if not saved and (stored or not wanted):
            return None
        sources, done = [], 0
        for block in blocks_of(start, stop, len(wanted.columns) if wanted else next(iter(saved.values())).width):
            rows = slice(done, done + block.size)
            done = rows.stop
            if wanted:
                sources.append((wanted.full, wanted.in_full(block), rows, slice(None)))
            overlaps = ((name, part.overlap(block)) for name, part in saved.items())
            sources += [(name, found[0], rows, found[1]) for name, found in overlaps if found]
        return sources

    def verify(self, key: str, start: int = 0, stop: int | None = None) -> None:
        """Each piece that the range touches, and the size and header of its file."""
        stop = self.entry(key).size if stop is None else stop
        if (sources := self._sources(key, start, stop)) is not None:
            for source, block, _, _ in sources:
                self.verify(source, block.start, block.stop)
            return
        width = dtype_named(self.entry(key).dtype).itemsize
        for piece in self._pieces(key, start, stop):
            if piece in self._sound_pieces:
                continue
            self._verify_shard(piece.shard)
            if self._checksum(piece.shard, piece.offset, (piece.stop - piece.start) * width) != piece.checksum:
                raise Damaged(f"{self.path_of(piece.shard)} is damaged: the checksum of {key} does not match.")
            self._sound_pieces.add(piece)

    def verify_extents(self, extents: Iterable[Extent]) -> None:
        for extent in extents:
            self.verify(extent.key, extent.start, extent.stop)

    def _verify_shard(self, index: int) -> None:
        if index in self._sound_shards:
            return
        shard, path = self.manifest.shards[index], self.path_of(index)
        with self._open(index) as file:
            if (size := file.seek(0, 2)) != shard.size:
                raise Damaged(f"{path} is damaged: it has {size:,} bytes, and was written with {shard.size:,}.")
        if self._checksum(index, 0, shard.header_size) != shard.header_checksum:
            raise Damaged(f"{path} is damaged: the checksum of its header does not match.")
        self._sound_shards.add(index)

    def problems(self) -> list[str]:
        """Checks every byte, and gives the first fault of each shard."""
        found: dict[int, str] = {}
        for key, tensor in self.manifest.tensors.items():
            for piece in (piece for piece in tensor.pieces if piece.shard not in found):
                try:
                    self.verify(key, piece.start, piece.stop)
                except Damaged as error:
                    found[piece.shard] = str(error)
        return [found[shard] for shard in sorted(found)]

    def read_into(self, key: str, start: int, target: Tensor) -> None:
        """Fill a flat CPU tensor of any dtype. It does not verify."""
        stop = start + target.numel()
        if (sources := self._sources(key, start, stop)) is not None:
            for source, block, rows, columns in sources:
                covering = target.new_empty(block.stop - block.start)
                self.read_into(source, block.start, covering)
                values = covering.as_strided((len(block.rows), len(block.columns)), (block.width, 1))
                target[rows].view(len(block.rows), -1)[:, columns] = values
            return
        dtype = dtype_named(self.entry(key).dtype)
        for piece in self._pieces(key, start, stop):
            first, last = max(start, piece.start), min(stop, piece.stop)
            part = target[first - start : last - start]
            stored = part if part.dtype == dtype else torch.empty_like(part, dtype=dtype)
            with self._open(piece.shard) as file:
                file.seek(piece.offset + (first - piece.start) * dtype.itemsize)
                _fill(file, bytes_of(stored))
            if stored is not part:
                part.copy_(stored)

    def tensor(self, key: str) -> Tensor:
        """All of it, verified."""
        return self.part(None, key)

    def verify_part(self, split: Split | None, key: str) -> None:
        if split:
            self.verify(split.key_of(key), 0, split.own_shape.numel())
        else:
            self.verify(key)

    def part(self, split: Split | None, key: str) -> Tensor:
        """This rank's, verified."""
        self.verify_part(split, key)
        stored = self.entry(key)
        values = torch.empty(split.own_shape if split else stored.shape, dtype=dtype_named(stored.dtype), device="cpu")
        self.read_into(split.key_of(key) if split else key, 0, values.view(-1))
        return values

    def record(self, rank: int) -> dict[str, Any]:
        record: dict[str, Any] = decode(json.loads(bytes(bytes_of(self.tensor(record_key(rank))))), self.tensor)
        return record

    def path_of(self, shard: int) -> Path:
        return self.folder / self.manifest.shards[shard].name

    def _pieces(self, key: str, start: int, stop: int) -> Iterator[Piece]:
        pieces = self.entry(key).pieces
        index = bisect_right(pieces, start, key=lambda piece: piece.stop)
        while index < len(pieces) and pieces[index].start < stop:
            yield pieces[index]
            index += 1

    def _checksum(self, shard: int, offset: int, size: int) -> str:
        checksum = xxhash.xxh3_64()
        with self._open(shard) as file:
            file.seek(offset)
            for done in range(0, size, _BLOCK_BYTES):
                _fill(file, block := self._block[: size - done])
                checksum.update(block)
        return checksum.hexdigest()

    @contextlib.contextmanager
    def _open(self, shard: int) -> Iterator[FileIO]:
        path = self.path_of(shard)
        try:
            kept = self._open_shards
            if kept is not None and shard not in kept and len(kept) < _MOST_OPEN_SHARDS:
                kept[shard] = FileIO(path)
            with contextlib.nullcontext(kept[shard]) if kept and shard in kept else FileIO(path) as file:
                yield file
        except FileNotFoundError:
            raise Damaged(
                f"{path} is missing. Rank {shard} of {len(self.manifest.shards)} wrote it; if that was to another "
                "host's disk, copy it here."
            ) from None
        except (OSError, EOFError) as error:
            raise Damaged(f"{path} cannot be read ({getattr(error, 'strerror', 'it ends early')}).") from None


def read_checkpoint(directory: Path, tag: str | None, read: Callable[[Reader], folders.Result]) -> folders.Result:
    """In one process. `read` may be called again, with the checkpoint that has replaced its first one."""

    def attempt() -> folders.Result:
        if not (folder := folders.find(directory, tag)):
            raise CheckpointError(f"{directory} has no checkpoint. Name the directory that one was saved in.")
        reader = Reader(folder, manifests.read(folder))
        with reader.keeping_shards_open():
            return read(reader)

    return folders.read_despite_saves(directory, attempt)


def _fill(file: FileIO, memory: memoryview) -> None:
    while memory:
        if not (count := file.readinto(memory)):
            raise EOFError
        memory = memory[count:]
