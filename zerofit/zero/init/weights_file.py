"""Reads named tensors from one safetensors file, or from a Hugging Face folder, one at a time."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from zerofit.errors import ZerofitError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _files_of(path: Path) -> list[Path]:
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


class WeightsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in _files_of(path):
            try:
                with safe_open(file, "pt") as tensors:
                    self.shapes |= {key: tuple(tensors.get_slice(key).get_shape()) for key in tensors.keys()}  # noqa: SIM118
                    self._files |= dict.fromkeys(tensors.keys(), file)
            except (OSError, SafetensorError) as error:
                raise ZerofitError(f"weights: {file} is not a readable safetensors file ({error}).") from None

    def read(self, key: str) -> Tensor:
        # Opened anew each time: the pages of a mapping count as this process's memory for as long as it lasts.
        with safe_open(self._files[key], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(key)
        return tensor
