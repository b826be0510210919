"""Quantised files. FP8 weights are multiplied by their scales; a form that packed_file.py does not know is refused."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.errors import ZerofitError, some_of
from zerofit.integrations.hugging_face.folders import read_config
from zerofit.zero.init.weights_file import WeightsFile

_FP8_METHODS = {"fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "quark"}
# By the end of a key, for a file that has no config to say so.
_FORMS = {
    r"qweight|qzeros": "GPTQ or AWQ",
    r"absmax|quant_state\.\w+|SCB": "bitsandbytes",
    r"\w+_blocks": "MXFP4",
    r"weight_packed": "compressed-tensors",
    r"weight_scale_2|weight_global_scale": "NVFP4",
    r"W_q": "HQQ",
    r"\w*_qdata|weight\._data": "torchao or quanto",
}
_OF_ACTIVATIONS = re.compile(r"(input|output|activation|[qkv]|kv)_scale(_ub)?$|qscale_act$|scale_input$")
_CHANGES_WEIGHTS = re.compile(r"scale|zero_point|g_idx")


class Scale(NamedTuple):
    key: str
    block: list[int]
    """For each dimension, how many weights share one value."""


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize == 1


def module_of(key: str) -> str:
    return key.rpartition(".")[0]


def _names_of_scale(key: str) -> list[str]:
    """Despite its name, `weight_scale_inv` too multiplies the weight."""
    beside = [key.removesuffix("weight") + name for name in ("scale", "qscale_weight", "scale_weight")]
    return [f"{key}_scale_inv", f"{key}_scale", *beside]


def _changes_one_of(key: str, weights: Collection[str], fp8_modules: Collection[str]) -> bool:
    """An unquantised file too may have a spare key with "scale" in its name, so it must belong to a weight."""
    if not _CHANGES_WEIGHTS.search(key.rpartition(".")[2]) or _OF_ACTIVATIONS.search(key):
        return False
    return module_of(key) in fp8_modules or re.sub(r"_(scale|zero_point|g_idx)\w*$", "", key) in weights


def dequantise(values: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    """In fp32. A dimension's last block may be short."""
    scales = scales.float().reshape([-(-size // each) for size, each in zip(values.shape, block, strict=True)])
    result = values.to(torch.float32, copy=True)
    _scale_in_place(result, scales, block)
    return result


def _scale_in_place(values: Tensor, scales: Tensor, block: list[int]) -> None:
    """A row of blocks at a time, since the scales spread out would be as large as the weights."""
    blocked = [dim for dim, count in enumerate(scales.shape) if count not in (1, values.shape[dim])]
    if len(blocked) > 1:
        dim = blocked[0]
        for rows, scale in zip(values.split(block[dim], dim), scales.split(1, dim), strict=True):
            _scale_in_place(rows, scale, block)
        return
    for dim in blocked:
        scales = scales.repeat_interleave(block[dim], dim).narrow(dim, 0, values.shape[dim])
    values.mul_(scales)


class Quantisation:
    """What a file's config and keys say of how its weights are stored."""

    def __init__(self, file: WeightsFile) -> None:
        self._file, config = file, read_config(file.path)
        inner = config.get("text_config")
        sections = [each.get("quantization_config") for each in (config, inner) if isinstance(each, dict)]
        self.config: dict[str, Any] = next((each for each in sections if isinstance(each, dict)), {})
        self._method = self.config.get("quant_method") or ("an unnamed method" if self.config else None)

    def form(self, spare: Iterable[str]) -> str | None:
        """Its name, if the file is quantised in a form that cannot be read. `spare` are the keys that fit nothing."""
        ends = {".".join(key.split(".")[-2:]) for key in spare}
        found = (form for end, form in _FORMS.items() if any(re.search(rf"(^|\.)({end})$", each) for each in ends))
        if form := next(found, None):
            return self._method or form
        is_fp8 = self._method in _FP8_METHODS and any(map(_is_fp8, self._file.stand_ins.values()))
        return None if is_fp8 else self._method

    def refusal(self, form: str, detail: str = "") -> ZerofitError:
        return ZerofitError(
            f"weights: {self._file.path} is quantised with {form}{detail}. Only FP8 weights with their scales, and "
            "whole files of bitsandbytes or torchao, can be read here. Pass the unquantised model's weights, or load "
            "these with from_pretrained and leave `weights` out."
        )

    def scales(self, weights: Collection[str], spare: Collection[str]) -> dict[str, Scale]:
        """For those of the `weights` that have one among the `spare` keys. A scale is never just dropped."""
        narrow = [key for key in weights if _is_fp8(self._file.stand_ins[key])]
        scales = {}
        for key in narrow:
            if name := next((name for name in _names_of_scale(key) if name in spare), None):
                scales[key] = Scale(name, self._block_of(key, name))
        taken, modules = {scale.key for scale in scales.values()}, {module_of(key) for key in narrow}
        if left := sorted(key for key in spare if key not in taken and _changes_one_of(key, weights, modules)):
            raise self.refusal(self._method or "scales", f", and nothing says how to apply {some_of(left, 2)}")
        # A file with neither a config nor any scales just holds its weights in a narrow type.
        if (self._method or scales) and (unscaled := [key for key in narrow if key not in scales]):
            raise ZerofitError(
                f"weights: {unscaled[0]} is float8, and {self._file.path} lacks its scale. Download it again."
            )
        return scales

    def unused_with(self, scales: dict[str, Scale], spare: Iterable[str]) -> list[str]:
        """The spare keys that the user should hear of. The scales of activations are not among them."""
        taken = {scale.key for scale in scales.values()}
        return [key for key in spare if key not in taken and not (scales and _OF_ACTIVATIONS.search(key))]

    def _block_of(self, key: str, scale_key: str) -> list[int]:
        shape, scale = list(self._file.stand_ins[key].shape), self._file.stand_ins[scale_key]
        if not scale.is_floating_point():
            raise self.refusal(self._method or "MXFP8", f", whose {scale_key} is of type {scale.dtype}")
        if scale.numel() == 1:
            return [max(size, 1) for size in shape]
        # A scale for each row or for each expert may lack the dimensions after that one.
        counts = [*scale.shape, *[1] * (len(shape) - scale.dim())]
        declared = self._declared_blocks()
        for block in declared or [_plain_block(shape, counts)]:
            block = [*[1] * len(shape), *block][-len(shape) :]
            block = [size if count == 1 else each for size, count, each in zip(shape, counts, block, strict=False)]
            if [-(-size // each) for size, each in zip(shape, block, strict=True)] == counts:
                return block
        if len(counts) == len(shape) and all(count in (1, size) for count, size in zip(counts, shape, strict=True)):
            return [size // count for size, count in zip(shape, counts, strict=True)]
        raise ZerofitError(
            f"weights: the float8 tensor {key} has shape {tuple(shape)} and its scales {tuple(scale.shape)}, which "
            f"does not fit {f'blocks of {declared[0]}' if declared else 'any usual size of block'}. Give the right "
            "quantization_config.weight_block_size in the config.json beside it."
        )

    def _declared_blocks(self) -> list[list[int]]:
        groups = self.config.get("config_groups")  # of compressed-tensors
        schemes = [group.get("weights") or {} for group in (groups or {}).values() if isinstance(group, dict)]
        blocks = [self.config.get("weight_block_size")]
        blocks += [scheme.get("block_structure") or [1, scheme.get("group_size")] for scheme in schemes]
        return [b for b in blocks if isinstance(b, list) and all(isinstance(size, int) and size > 0 for size in b)]


def _plain_block(shape: list[int], counts: list[int]) -> list[int]:
    """Without a config, only blocks that are powers of two and leave no remainder are certain."""
    sizes = [size // count if count and size % count == 0 else 1 for size, count in zip(shape, counts, strict=False)]
    return [size if size.bit_count() == 1 else 1 for size in sizes]
