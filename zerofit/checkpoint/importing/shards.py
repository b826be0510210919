"""Writes one shard of an imported checkpoint, a window at a time."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerofit.checkpoint.format.encoding import encode
from zerofit.checkpoint.format.tensor_file import Spec
from zerofit.checkpoint.importing.partitions import Joined
from zerofit.checkpoint.importing.torch_file import SavedTensor
from zerofit.checkpoint.io.contents import ShardFile, piece_name, record_bytes
from zerofit.checkpoint.io.reader import record_key
from zerofit.device import CPU, allocate
from zerofit.zero.state.windows import WINDOW, Extent


class Shard:
    """Its tensors stay in the source's files until `write`."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.tensors: dict[str, Joined | Tensor] = {}

    def add(self, key: str, value: Joined | SavedTensor | Tensor) -> str:
        self.tensors[key] = Joined.whole(value) if isinstance(value, SavedTensor) else value
        return key

    def encode(self, value: Any, where: str) -> Any:
        """As JSON. The tensors in it go into this shard."""
        return encode(value, where, lambda each: self.add(f"rank{self.rank}/{len(self.tensors)}", each), (SavedTensor,))

    def add_record(self, record: dict[str, Any]) -> None:
        self.add(record_key(self.rank), record_bytes(record, self.encode))

    def _pieces(self) -> dict[str, Extent]:
        """By their names in the file."""
        pieces = {}
        for key, tensor in self.tensors.items():
            size = torch.Size(tensor.shape).numel()
            for start in range(0, size, WINDOW):
                piece = Extent(key, tuple(tensor.shape), start, slice(0, min(WINDOW, size - start)))
                pieces[piece_name(piece)] = piece
        return pieces

    def write(self, path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
        """Gives the manifest's entries for the file, and for its tensors."""
        pieces = self._pieces()
        specs = {key: Spec(tensor.dtype, list(tensor.shape)) for key, tensor in self.tensors.items()}
        shard = ShardFile(self.rank, path, specs, pieces.values())
        sizes = {name: piece.span.stop * specs[piece.key].dtype.itemsize for name, piece in pieces.items()}
        window = allocate(max(sizes.values()), torch.uint8, CPU)
        try:
            for name in shard.file.offsets:
                piece, tensor = pieces[name], self.tensors[pieces[name].key]
                values = window[: sizes[name]].view(tensor.dtype)
                if isinstance(tensor, Joined):
                    tensor.read_into(piece.start, values)
                else:
                    values.copy_(tensor.reshape(-1)[piece.start : piece.stop])
                shard.write(piece, values)
            return shard.finish(), shard.tensors
        finally:
            shard.file.close()
