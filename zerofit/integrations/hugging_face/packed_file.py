"""A file whose weights bitsandbytes or torchao has packed, shown as if each were one tensor of its true shape."""

import importlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.zero.init.weights_file import WeightsFile

_STATE_OF_4BIT = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_BESIDE_4BIT = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


class PackedEntry(NamedTuple):
    library: str
    keys: list[str]
    make: Callable[[dict[str, Tensor]], Tensor]
    """The weight, from the values of the keys, on their device."""


class PackedFile(WeightsFile):
    def __init__(self, path: Path, files: list[Path]) -> None:
        super().__init__(path, files)
        self.packed: dict[str, PackedEntry] = {}
        self._stored = dict(self.stand_ins)
        for key in self._stored:
            if found := _STATE_OF_4BIT.fullmatch(key):
                self._add_4bit(found[1], key)
            elif key.rpartition(".")[2] == "SCB":
                self._add_8bit(key.removesuffix("SCB"))
        if any("._" in key for key in self._stored):
            self._add_torchao([file for file in files if file.suffix == ".safetensors"])

    def read_packed(self, key: str, device: torch.device) -> Tensor:
        entry = self.packed[key]
        # Copies, since what is read is mapped from the file.
        return entry.make({key: values.to(device, copy=True) for key, values in self.read(entry.keys).items()})

    def _library(self, name: str) -> Any:
        library = name.partition(".")[0]
        try:
            return importlib.import_module(name)
        except ImportError:
            raise ZerofitError(
                f"weights: {self.path} is quantised with {library}. Run `pip install {library}`."
            ) from None

    def _add(self, key: str, entry: PackedEntry, shape: Any, dtype: torch.dtype) -> None:
        for each in entry.keys:
            del self.stand_ins[each]
        self.packed[key], self.stand_ins[key] = entry, torch.empty(shape, dtype=dtype, device="meta")

    def _add_4bit(self, key: str, state_key: str) -> None:
        library = self._library("bitsandbytes")
        state = library.utils.unpack_tensor_to_dict(self.read([state_key])[state_key])
        beside = [f"{key}.{name}" for name in _BESIDE_4BIT if "nested_offset" in state or "nested" not in name]
        if missing := [each for each in (key, *beside) if each not in self._stored]:
            raise ZerofitError(f"weights: {self.path} has 4-bit weights, but lacks {missing[0]}. Download it again.")

        def make(values: dict[str, Tensor]) -> Tensor:
            codes = values.pop(key)
            weight: Tensor = library.nn.Params4bit.from_prequantized(codes, values, device=codes.device)
            return weight

        entry = PackedEntry("bitsandbytes", [key, state_key, *beside], make)
        self._add(key, entry, state["shape"], getattr(torch, state["dtype"]))

    def _add_8bit(self, prefix: str) -> None:
        key, scales = f"{prefix}weight", f"{prefix}SCB"
        if key not in self._stored or self._stored[key].dtype is not torch.int8:
            return

        def make(values: dict[str, Tensor]) -> Tensor:
            kind = self._library("bitsandbytes").nn.Int8Params
            if any(bool(each.any()) for name, each in values.items() if name.endswith("weight_format")):
                raise ZerofitError(f"weights: {key} has an 8-bit layout that bitsandbytes has given up. Quantise anew.")
            weight: Tensor = kind(values[key], requires_grad=False, CB=values[key], SCB=values[scales])
            return weight

        keys = [each for each in (key, scales, f"{prefix}weight_format") if each in self._stored]
        self._add(key, PackedEntry("bitsandbytes", keys, make), self._stored[key].shape, torch.float16)

    def _add_torchao(self, files: list[Path]) -> None:
        metadata: dict[str, str] = {}
        for file in files:
            with safe_open(file, "pt") as opened:
                metadata |= opened.metadata() or {}
        for key in json.loads(metadata.get("tensor_names", "[]")):
            layer, _, name = key.rpartition(".")
            if keys := [each for each in self._stored if each.startswith(f"{layer}._{name}_")]:
                self._add_wrapper(key, keys, {"tensor_names": json.dumps([key]), key: metadata[key]})

    def _add_wrapper(self, key: str, keys: list[str], metadata: dict[str, str]) -> None:
        unflatten = self._library("torchao.prototype.safetensors.safetensors_support").unflatten_tensor_state_dict

        def make(values: dict[str, Tensor]) -> Tensor:
            if (weight := unflatten(values, metadata)[0].get(key)) is None:
                raise ZerofitError(f"weights: {self.path} lacks a part of the quantised {key}. Download it again.")
            return weight

        stand_in = make({each: self._stored[each] for each in keys})
        self._add(key, PackedEntry("torchao", keys, make), stand_in.shape, stand_in.dtype)
