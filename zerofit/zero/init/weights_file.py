"""Reads named tensors from safetensors files, or from those of `torch.save`, a few at a time."""

import pickle
import zipfile
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from zerofit.errors import ZerofitError

_SUFFIXES_OF_PICKLES = (".bin", ".pt", ".pth")


class WeightsFile:
    """Files are opened anew for each read: the pages of a mapping count as this process's memory while it lasts."""

    def __init__(self, path: Path, files: list[Path]) -> None:
        self.path = path
        self.stand_ins: dict[str, Tensor] = {}
        """By key, a meta tensor of its shape and type."""
        self._files: dict[str, Path] = {}
        self._unmapped: dict[Path, dict[str, Tensor]] = {}
        for file in files:
            found = _unpickle(file, "meta") if file.suffix in _SUFFIXES_OF_PICKLES else _stand_ins_of_safetensors(file)
            self.stand_ins |= found
            self._files |= dict.fromkeys(found, file)

    def read(self, keys: Iterable[str]) -> dict[str, Tensor]:
        by_file, values = defaultdict(list), dict[str, Tensor]()
        for key in keys:
            by_file[self._files[key]].append(key)
        for file, wanted in by_file.items():
            if file.suffix in _SUFFIXES_OF_PICKLES:
                tensors = self._tensors_of_pickle(file)
                values |= {key: tensors[key] for key in wanted}
            else:
                with safe_open(file, "pt") as opened:
                    values |= {key: opened.get_tensor(key) for key in wanted}
        return values

    def _tensors_of_pickle(self, file: Path) -> dict[str, Tensor]:
        if zipfile.is_zipfile(file):
            return _unpickle(file, "cpu")
        # The format of torch before 1.6 can only be read whole, so one such file at a time is kept.
        if file not in self._unmapped:
            self._unmapped.clear()
            self._unmapped[file] = _unpickle(file, "cpu")
        return self._unmapped[file]


def _stand_ins_of_safetensors(file: Path) -> dict[str, Tensor]:
    stand_ins, dtypes = {}, {}
    try:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118
                stored = tensors.get_slice(key)
                if stored.get_dtype() not in dtypes:  # the library names a type only in its own words
                    dtypes[stored.get_dtype()] = tensors.get_tensor(key).dtype
                stand_ins[key] = torch.empty(stored.get_shape(), dtype=dtypes[stored.get_dtype()], device="meta")
    except (OSError, SafetensorError) as error:
        raise ZerofitError(f"weights: {file} is not a readable safetensors file ({error}).") from None
    return stand_ins


def _unpickle(file: Path, device: str) -> dict[str, Tensor]:
    try:
        content = torch.load(file, device, weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise ZerofitError(
            f"weights: {file} is damaged, or cannot be loaded without running its code: it holds other objects than "
            "tensors, or has the format from before torch 1.6, which torch 2.16 no longer reads safely. If you trust "
            "it, load it yourself, and save its state_dict with safetensors.torch.save_file."
        ) from None
    except Exception as error:  # which one depends on where the file is damaged
        raise ZerofitError(f"weights: {file} is not a readable file of torch.save ({error}).") from None
    tensors = {k: v for k, v in content.items() if isinstance(v, Tensor)} if isinstance(content, dict) else {}
    if not tensors or not all(isinstance(key, str) for key in tensors):
        raise ZerofitError(f"weights: {file} is not a state_dict. Save the model's by itself, and name that file.")
    return {key: tensor.detach() for key, tensor in tensors.items()}
