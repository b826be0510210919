"""Exports a checkpoint, in one process and a window at a time."""

from collections.abc import Iterator
from pathlib import Path

import torch

from zerofit.checkpoint.export.writer import Export, Source
from zerofit.checkpoint.format.tensor_file import Spec, dtype_named
from zerofit.checkpoint.io.reader import Reader
from zerofit.device import CPU, allocate
from zerofit.zero.state.windows import WINDOW


def export_checkpoint(reader: Reader, directory: Path, dtype: torch.dtype | None, exclude_frozen: bool) -> None:
    manifest = reader.manifest
    keys = {entry.tensor for entry in manifest.model.values()}
    specs = {key: Spec(dtype_named(t.dtype), t.shape) for key, t in manifest.tensors.items() if key in keys}
    has_extra = any(entry.kind == "extra" for entry in manifest.model.values())
    source = Source(manifest.model, specs, reader.record(0)["extra_state"] if has_extra else {}, manifest.hugging_face)
    export = Export(directory, source, dtype, exclude_frozen or bool(manifest.left_out))
    # Reused, since a new tensor for each window would leave holes in malloc's heap.
    windows = {stored: allocate(WINDOW, stored, CPU) for stored in {spec.dtype for spec in specs.values()}}

    def parts_of(key: str) -> Iterator[torch.Tensor]:
        size = manifest.tensors[key].size
        for start in range(0, size, WINDOW):
            values = windows[specs[key].dtype][: size - start]
            reader.verify(key, start, start + len(values))
            reader.read_into(key, start, values)
            yield values

    export.write(map(parts_of, export.keys))
