"""The files of a model's folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from zerofit.errors import ZerofitError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PREFERRED_FIRST = (_SINGLE, _INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def weight_files(path: Path, beside: Iterable[str] = ()) -> list[Path]:
    """Of a folder, an index or a single file. In a folder, the files named `beside` count too."""
    if not path.exists():
        raise ZerofitError(
            f"weights: {path} does not exist. For a model on the Hub, pass huggingface_hub.snapshot_download(name)."
        )
    if path.is_dir():
        return weight_files(_main_file(path)) + [path / name for name in beside if (path / name).exists()]
    if path.suffix == ".gguf":
        raise ZerofitError(f"weights: {path} is a GGUF file. Load it with from_pretrained, and leave `weights` out.")
    return _files_in_index(path) if path.name.endswith(".index.json") else [path]


def _main_file(folder: Path) -> Path:
    named = read_config(folder).get("transformers_weights")
    for name in [str(named)] if _is_inside(named) else _PREFERRED_FIRST:
        if (folder / name).exists():
            return folder / name
    if (folder / "adapter_config.json").exists():
        raise ZerofitError(
            f"weights: {folder} has only an adapter. Load the base model with from_pretrained, add the adapter with "
            "PeftModel.from_pretrained, and leave `weights` out."
        )
    raise ZerofitError(f"weights: {folder} has neither {_SINGLE} nor {_INDEX} nor pytorch_model.bin. Name a file.")


def _is_inside(name: object) -> bool:
    return isinstance(name, str) and Path(name).name == name and name not in ("", "..")


def _files_in_index(index: Path) -> list[Path]:
    try:
        names = set(json.loads(index.read_text())["weight_map"].values())
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ZerofitError(f"weights: {index} has no readable weight_map. Download it again.") from None
    if outside := [name for name in names if not _is_inside(name)]:
        raise ZerofitError(f"weights: {index} points outside its folder, to {outside[0]}.")
    return [index.parent / name for name in sorted(names)]


def read_config(path: Path) -> dict[str, Any]:
    """The config.json in this folder, or beside this file. Weights need none."""
    try:
        config = json.loads(((path if path.is_dir() else path.parent) / "config.json").read_bytes())
    except (OSError, ValueError):
        return {}
    return config if isinstance(config, dict) else {}
