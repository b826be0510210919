"""The files of an export: which tensors go into which, under which names."""

import json
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zerofit.checkpoint.format.manifest import HuggingFace, ModelEntry
from zerofit.checkpoint.format.tensor_file import CODES, Spec, TensorFile, bytes_of, dtype_name
from zerofit.checkpoint.io.staging import sync_folder, write_synced
from zerofit.device import dense
from zerofit.errors import CheckpointError, some_of

LARGEST_FILE_BYTES = 5 * 10**9
_INDEX, _ADAPTER = "model.safetensors.index.json", "adapter_model.safetensors"
_OF_A_MODEL = re.compile(
    r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|adapter_(model.safetensors|config.json)"
)
# Under the usual name, `from_pretrained` would fill the gaps with random weights.
_PARTIAL = "trainable.safetensors"
_log = logging.getLogger("zerofit")
# In elements. A cast and its check make several temporaries, and large ones would leave holes in malloc's heap.
_CAST_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Source:
    entries: dict[str, ModelEntry]
    specs: dict[str, Spec]
    """By the key that the entries give."""
    extra: dict[str, Any]
    hugging_face: HuggingFace


def _split(names: list[str], sizes: list[int]) -> dict[str, list[str]]:
    groups: list[list[str]] = []
    room = -1
    for name, size in zip(names, sizes, strict=True):
        if size > room:
            groups.append([])
            room = LARGEST_FILE_BYTES
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": names}
    return {f"model-{at + 1:05}-of-{len(groups):05}.safetensors": group for at, group in enumerate(groups)}


class Export:
    """Files get their names only when all are complete. A tied tensor is written under each of its names, since
    `load_state_dict` wants them all."""

    def __init__(self, directory: Path, source: Source, dtype: torch.dtype | None, exclude_frozen: bool) -> None:
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype in CODES):
            raise CheckpointError(f"dtype is {dtype!r}. Pass a floating-point type, such as torch.bfloat16.")
        self._directory, self._source = directory, source
        self._extra = {name: value for name, value in source.extra.items() if _is_storable(value)}
        if dropped := [name for name in source.extra if name not in self._extra]:
            _log.warning("zerofit: safetensors holds only tensors, so the export lacks %s.", some_of(dropped))
        keys = {name: e.tensor for name, e in source.entries.items() if e.tensor and e.tensor in source.specs}
        weights = {keys[name] for name in keys if source.entries[name].kind != "buffer"}
        self._specs = {
            key: Spec(dtype if dtype and key in weights and _is_castable(spec.dtype) else spec.dtype, spec.shape)
            for key, spec in source.specs.items()
        } | {name: Spec(value.dtype, value.shape) for name, value in self._extra.items()}
        self._dtype = next((self._specs[key].dtype for key in keys.values() if key in weights), None)

        exported = {
            name: key for name, key in keys.items() if not exclude_frozen or source.entries[name].kind != "frozen"
        }
        exported |= {name: name for name in self._extra}
        adapter = {key: keys[name] for key, name in source.hugging_face.adapter.items() if name in keys}
        files = _split(list(exported), [self._specs[key].nbytes for key in exported.values()])
        self._contents = {file: {name: exported[name] for name in names} for file, names in files.items()}
        self._is_complete = not exclude_frozen or all(entry.kind != "frozen" for entry in source.entries.values())
        if not self._is_complete:
            self._contents = {} if adapter else {_PARTIAL: exported}
        if adapter:
            self._contents[_ADAPTER] = adapter
        self._files: dict[str, TensorFile] = {}
        self.targets: dict[str, list[tuple[TensorFile, int]]] = {}
        for file, contents in self._contents.items():
            if odd := [name for name, key in contents.items() if self._specs[key].dtype not in CODES]:
                raise CheckpointError(f"safetensors has no type for {some_of(odd)}. Use engine.full_state_dict().")
            specs = {name: self._specs[key] for name, key in contents.items()}
            self._files[file] = output = TensorFile(self._staged(file), specs)
            for name, key in contents.items():
                self.targets.setdefault(key, []).append((output, output.offsets[name]))

    def _staged(self, name: str) -> Path:
        return self._directory / f".zerofit-{name}.part"

    def write(self, key: str, start: int, values: Tensor) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        dtype = self._specs[key].dtype
        for index, part in enumerate(values.detach().reshape(-1).split(_CAST_AT_ONCE)):
            cast = dense(part.to("cpu", dtype))
            if dtype != part.dtype and cast.float().isinf().sum() > part.isinf().sum().cpu():
                raise CheckpointError(f"{key} has values too large for {dtype_name(dtype)}. Use bf16 or fp32.")
            for file, offset in self.targets[key]:
                file.write(offset + (start + index * _CAST_AT_ONCE) * dtype.itemsize, bytes_of(cast))

    def finish(self) -> None:
        self._directory.mkdir(parents=True, exist_ok=True)
        for name, value in self._extra.items():
            if name in self.targets:
                self.write(name, 0, value)
        texts: dict[str, Any] = {name: dict(content) for name, content in self._source.hugging_face.files.items()}
        if "config.json" in texts and self._dtype:
            texts["config.json"]["dtype"] = dtype_name(self._dtype)
        if _PARTIAL in self._files:
            texts = {}
        if len(parts := [file for file in self._files if file != _ADAPTER]) > 1:
            size = sum(self._specs[key].nbytes for file in parts for key in self._contents[file].values())
            places = {name: file for file in parts for name in self._contents[file]}
            texts[_INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
        for file in self._files.values():
            file.finish()
        for name, content in texts.items():
            write_synced(self._staged(name), json.dumps(content, indent=2) + "\n")
        for name in (*self._files, *texts):
            self._staged(name).replace(self._directory / name)
        for path in self._directory.iterdir():  # an earlier export's would be read in place of these, or on top
            if self._is_complete and _OF_A_MODEL.fullmatch(path.name) and path.name not in (*self._files, *texts):
                path.unlink()
        sync_folder(self._directory)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for path in self._directory.glob(self._staged("*").name):
            path.unlink()


def _is_castable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_storable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in CODES
