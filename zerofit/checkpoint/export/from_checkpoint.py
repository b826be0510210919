"""Exports a checkpoint, in one process and a window at a time."""

import itertools
from pathlib import Path

import torch

from zerofit.checkpoint.export.contents import Source
from zerofit.checkpoint.export.writer import Export
from zerofit.checkpoint.format.tensor_file import Spec, dtype_named
from zerofit.checkpoint.io.reader import Reader
from zerofit.device import CPU, allocate
from zerofit.zero.state.windows import WINDOW


def export_checkpoint(
    reader: Reader, directory: Path, dtype: torch.dtype | None, exclude_frozen: bool, *, own_names: bool = False
) -> None:
    """With `own_names`, a transformers model too is written as its state_dict, and not as `save_pretrained` does."""
    manifest = reader.manifest
    keys = {entry.tensor for entry in manifest.model.values()}
    specs = {key: Spec(dtype_named(t.dtype), t.shape) for key, t in manifest.tensors.items() if key in keys}
    has_extra = any(entry.kind == "extra" for entry in manifest.model.values())
    hugging_face = manifest.hugging_face.model_copy(update={"tensors": {}} if own_names else {})
    extra = reader.record(0)["extra_state"] if has_extra else {}
    source = Source(manifest.model, specs, extra, hugging_face, manifest.packed)
    export = Export(directory, source, dtype, exclude_frozen or bool(manifest.left_out))
    # Reused, since a new tensor for each window would leave holes in malloc's heap.
    windows = {stored: allocate(WINDOW, stored, CPU) for stored in {spec.dtype for spec in specs.values()}}

    def read(key: str, start: int, stop: int) -> torch.Tensor:
        stored, size = specs[key].dtype, stop - start
        values = windows[stored][:size] if size <= WINDOW else allocate(size, stored, CPU)
        reader.verify(key, start, stop)
        reader.read_into(key, start, values)
        return values

    export.write(itertools.repeat(read))
