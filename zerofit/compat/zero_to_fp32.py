"""A checkpoint's weights as full fp32 tensors. The script of this name beside each checkpoint calls `main`."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerofit.checkpoint.export.from_checkpoint import export_checkpoint
from zerofit.checkpoint.format import folders, manifest
from zerofit.checkpoint.io.reader import Reader
from zerofit.compat.lifetime import take_to_host
from zerofit.errors import CheckpointError

PathLike = str | os.PathLike[str]
_SCRIPT = '''"""Writes this checkpoint's weights as one model: python zero_to_fp32.py . OUTPUT_DIR"""

from zerofit.compat.zero_to_fp32 import main

main()
'''


def leave_script_in(directory: Path) -> None:
    """Never over DeepSpeed's own, which older checkpoints there still need."""
    if not (path := directory / "zero_to_fp32.py").exists():
        path.write_text(_SCRIPT)


def _open(directory: PathLike, tag: object) -> Reader:
    if not (folder := folders.find(Path(directory), None if tag is None else str(tag))):
        raise CheckpointError(f"{directory} has no checkpoint. Name the directory that one was saved in.")
    return Reader(folder, manifest.read(folder))


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: object = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    reader = _open(checkpoint_dir, tag)
    entries, stored = reader.manifest.model, reader.manifest.tensors
    keys = {
        name: entry.tensor
        for name, entry in entries.items()
        if entry.tensor and entry.tensor in stored and not (exclude_frozen_parameters and entry.kind == "frozen")
    }
    tensors = {key: reader.tensor(key) for key in set(keys.values())}
    widened = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    has_extra = any(entry.kind == "extra" for entry in entries.values())
    return {name: widened[key] for name, key in keys.items()} | (reader.record(0)["extra_state"] if has_extra else {})


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: PathLike, tag: object = None) -> nn.Module:
    """As in DeepSpeed, a model that was in an engine cannot go on training there."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    take_to_host(model).load_state_dict(state, strict=False)
    return model


def convert_zero_checkpoint_to_fp32_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    max_shard_size: object = None,
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    """One pytorch_model.bin, or with `safe_serialization` what `zerofit checkpoint export` writes."""
    if safe_serialization:
        return export_checkpoint(_open(checkpoint_dir, tag), Path(output_dir), torch.float32, exclude_frozen_parameters)
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag, exclude_frozen_parameters)
    save_atomically(state, Path(output_dir, "pytorch_model.bin"))


def save_atomically(state: dict[str, Any], path: Path) -> None:
    """The file gets its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    part = path.with_name(f".zerofit-{path.name}.part")
    try:
        with part.open("wb") as file:
            torch.save(state, file)
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=convert_zero_checkpoint_to_fp32_state_dict.__doc__)
    parser.add_argument("checkpoint_dir")
    parser.add_argument("output_dir")
    parser.add_argument("--max_shard_size", help="not used: safetensors files have at most 5 GB")
    parser.add_argument("--safe_serialization", action="store_true")
    parser.add_argument("-t", "--tag")
    parser.add_argument("--exclude_frozen_parameters", action="store_true")
    try:
        convert_zero_checkpoint_to_fp32_state_dict(**vars(parser.parse_args()))
    except (CheckpointError, OSError) as error:
        sys.exit(str(error))
