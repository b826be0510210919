"""Writes one shard of an imported checkpoint, a window at a time."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerofit.checkpoint.format.encoding import encode
from zerofit.checkpoint.format.tensor_file import Spec, TensorFile, dtype_name
from zerofit.checkpoint.importing.partitions import Joined
from zerofit.checkpoint.importing.torch_file import SavedTensor
from zerofit.checkpoint.io.contents import ShardFile, piece_name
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
        text = json.dumps({name: self.encode(value, name) for name, value in record.items()})
        self.add(record_key(self.rank), torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8))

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
        specs = {name: Spec(self.tensors[piece.key].dtype, [piece.span.stop]) for name, piece in pieces.items()}
        described = {
            key: {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape), "pieces": []}
            for key, tensor in self.tensors.items()
        }
        shard = ShardFile(self.rank, TensorFile(path, specs), described)
        window = allocate(max(spec.nbytes for spec in specs.values()), torch.uint8, CPU)
        try:
            for name in shard.file.offsets:
                piece, tensor = pieces[name], self.tensors[pieces[name].key]
                values = window[: specs[name].nbytes].view(tensor.dtype)
                if isinstance(tensor, Joined):
                    tensor.read_into(piece.start, values)
                else:
                    values.copy_(tensor.reshape(-1)[piece.start : piece.stop])
                shard.write(piece, values)
            return shard.finish(), described
        finally:
            shard.file.close()
