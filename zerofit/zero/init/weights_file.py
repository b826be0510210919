"""Reads named tensors from safetensors files, one at a time."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from zerofit.errors import ZerofitError


class WeightsFile:
    def __init__(self, path: Path, files: list[Path]) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._files: dict[str, Path] = {}
        for file in files:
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
