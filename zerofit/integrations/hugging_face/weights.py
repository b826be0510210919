"""Where a pretrained model's first values come from. This module is a `ModelLibrary`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from zerofit.errors import ZerofitError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def weight_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if (path / _SINGLE).exists():
        return [path / _SINGLE]
    try:
        names = set(json.loads((path / _INDEX).read_text())["weight_map"].values())
    except FileNotFoundError:
        raise ZerofitError(f"weights: {path} has neither {_SINGLE} nor {_INDEX}. Name a safetensors file.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ZerofitError(f"weights: {path / _INDEX} has no readable weight_map. Download it again.") from None
    if outside := [name for name in names if not isinstance(name, str) or Path(name).name != name]:
        raise ZerofitError(f"weights: {path / _INDEX} points outside its folder, to {outside[0]}.")
    return [path / name for name in sorted(names)]


def saved_names(model: nn.Module, name: str) -> Sequence[str]:
    """Some models are saved with the prefix of their base model, and some without."""
    prefix = f"{getattr(model, 'base_model_prefix', '')}."
    return name, name.removeprefix(prefix), prefix + name


def initialise(module: nn.Module, enclosing: Sequence[Any]) -> None:
    """The innermost pretrained model around a module has the code for it."""
    for model in enclosing:
        if hasattr(model, "base_model_prefix") and hasattr(model, "_init_weights"):
            model._init_weights(module)
            return


def modules_kept_in_fp32(model: nn.Module, *, fp16: bool) -> tuple[str, ...]:
    """Parts of names. A model has one list for both 16-bit types, and one more for fp16."""
    strict = "_keep_in_fp32_modules_strict"
    lists = [strict, "_keep_in_fp32_modules"] if fp16 else [strict]
    owners = [module for module in model.modules() if hasattr(type(module), strict)]
    return tuple(sorted({part for owner in owners for name in lists for part in getattr(owner, name, None) or ()}))
