"""A checkpoint's weights as full fp32 tensors. The script of this name beside each checkpoint calls `main`."""

import argparse
import io
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from zerofit.checkpoint.export.from_checkpoint import export_checkpoint
from zerofit.checkpoint.format.manifest import REPLACED
from zerofit.checkpoint.io.reader import Reader, read_checkpoint
from zerofit.checkpoint.io.staged_files import open_atomically
from zerofit.compat.client_state import unpacked
from zerofit.compat.lifetime import take_to_host
from zerofit.compat.zero import is_gathered
from zerofit.engine.step.precision import DTYPES
from zerofit.errors import CheckpointError

PathLike = str | os.PathLike[str]
Result = TypeVar("Result")
_DTYPES = DTYPES | {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_SCRIPT = '''"""Writes this checkpoint's weights as one model: python zero_to_fp32.py . OUTPUT_DIR"""

from zerofit.compat.zero_to_fp32 import main

main()
'''


def leave_script_in(directory: Path) -> None:
    """Never over DeepSpeed's own, which older checkpoints there still need."""
    if not (path := directory / "zero_to_fp32.py").exists():
        with open_atomically(path) as file:
            file.write(_SCRIPT.encode())


def _read(directory: PathLike, tag: object, read: Callable[[Reader], Result]) -> Result:
    return read_checkpoint(Path(directory), None if tag is None else str(tag), read)


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: PathLike, tag: object = None, exclude_frozen_parameters: bool = False, lazy_mode: bool = False
) -> dict[str, Any]:
    return _read(checkpoint_dir, tag, lambda reader: _state(reader, torch.float32, exclude_frozen_parameters))


def _state(reader: Reader, dtype: torch.dtype, exclude_frozen_parameters: bool) -> dict[str, Any]:
    entries = {name: entry for name, entry in reader.manifest.model.items() if not name.startswith(REPLACED)}
    stored = reader.manifest.tensors
    keys = {
        name: entry.tensor
        for name, entry in entries.items()
        if entry.tensor and entry.tensor in stored and not (exclude_frozen_parameters and entry.kind == "frozen")
    }
    tensors = {key: reader.tensor(key) for key in set(keys.values())}
    cast = {key: tensor.to(dtype) if tensor.is_floating_point() else tensor for key, tensor in tensors.items()}
    has_extra = any(entry.kind == "extra" for entry in entries.values())
    return {name: cast[key] for name, key in keys.items()} | (reader.record(0)["extra_state"] if has_extra else {})


def load_state_dict_from_zero_checkpoint(model: nn.Module, checkpoint_dir: PathLike, tag: object = None) -> nn.Module:
    """As in DeepSpeed, a model that was in an engine cannot go on training there, unless its weights are gathered."""
    state = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    (model if is_gathered(model) else take_to_host(model)).load_state_dict(state, strict=False)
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
    options = max_shard_size, safe_serialization, tag, exclude_frozen_parameters
    convert_zero_checkpoint_to_state_dict(checkpoint_dir, output_dir, torch.float32, *options)


def convert_zero_checkpoint_to_state_dict(
    checkpoint_dir: PathLike,
    output_dir: PathLike,
    dtype: torch.dtype | str = torch.float32,
    max_shard_size: object = None,
    safe_serialization: bool = False,
    tag: object = None,
    exclude_frozen_parameters: bool = False,
) -> None:
    if (wanted := _DTYPES.get(str(dtype).lower().removeprefix("torch."))) is None:
        raise CheckpointError(f"dtype is {dtype!r}. Pass one of {', '.join(_DTYPES)}.")
    output, partly = Path(output_dir), exclude_frozen_parameters
    if safe_serialization:
        return _read(
            checkpoint_dir, tag, lambda reader: export_checkpoint(reader, output, wanted, partly, own_names=True)
        )
    state = _read(checkpoint_dir, tag, lambda reader: _state(reader, wanted, partly))
    save_atomically(state, output / "pytorch_model.bin")


def save_atomically(state: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomically(path) as file:
        torch.save(state, file)


# Lightning's converter passes what these two give to torch.load. A checkpoint has no such files, so they are in memory.


def get_optim_files(checkpoint_dir: PathLike) -> list[io.BytesIO]:
    """It reads the stage there, to find the next file. A checkpoint is the same at every stage."""
    return [_in_memory({"optimizer_state_dict": {"zero_stage": 3}})]


def get_model_state_file(checkpoint_dir: PathLike, zero_stage: int) -> io.BytesIO:
    """With the step count and `client_state`."""

    def read(reader: Reader) -> dict[str, Any]:
        return {"global_steps": reader.manifest.global_steps, **unpacked(reader.record(0)["client_state"])}

    return _in_memory(_read(checkpoint_dir, None, read))


def _in_memory(content: Any) -> io.BytesIO:
    torch.save(content, file := io.BytesIO())
    file.seek(0)
    return file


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
