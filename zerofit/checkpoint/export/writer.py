"""The files of an export: which tensors go into which, under which names."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.format.manifest import REPLACED, HuggingFace, ModelEntry
from zerofit.checkpoint.format.tensor_file import CODES, Spec, TensorFile, bytes_of, dtype_name
from zerofit.checkpoint.io.files import write_synced
from zerofit.checkpoint.io.staged_files import StagedFiles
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


class _Entry(NamedTuple):
    key: str
    file: TensorFile
    offset: int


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
        keys = {name: key for name, key in keys.items() if not name.startswith(REPLACED)}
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
        self._staged, self._entries = StagedFiles(directory), list[_Entry]()
        for file, contents in self._contents.items():
            if odd := [name for name, key in contents.items() if self._specs[key].dtype not in CODES]:
                raise CheckpointError(f"safetensors has no type for {some_of(odd)}. Use engine.full_state_dict().")
            specs = {name: self._specs[key] for name, key in contents.items()}
            self._files[file] = output = TensorFile(self._staged.path_of(file), specs)
            self._entries += [_Entry(contents[name], output, offset) for name, offset in output.offsets.items()]

    @property
    def keys(self) -> list[str]:
        """Those that `write` needs, in the files' order. A tied tensor's comes once for each of its names."""
        return [entry.key for entry in self._entries if entry.key not in self._extra]

    def write(self, tensors: Iterator[Iterable[Tensor]]) -> None:
        """`tensors` gives the values of each of `keys`, in one or more consecutive parts."""
        try:
            self._staged.open()
            for entry in self._entries:
                self._write_tensor(entry, [self._extra[entry.key]] if entry.key in self._extra else next(tensors))
            self._finish()
        finally:
            for file in self._files.values():
                file.close()
            self._staged.close()

    def _write_tensor(self, entry: _Entry, parts: Iterable[Tensor]) -> None:
        dtype, offset = self._specs[entry.key].dtype, entry.offset
        for part in (part for values in parts for part in values.detach().reshape(-1).split(_CAST_AT_ONCE)):
            cast = dense(part.to("cpu", dtype))
            if dtype != part.dtype and cast.float().isinf().sum() > part.isinf().sum().cpu():
                raise CheckpointError(f"{entry.key} has values too large for {dtype_name(dtype)}. Use bf16 or fp32.")
            entry.file.write(offset, bytes_of(cast))
            offset += cast.nbytes

    def _finish(self) -> None:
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
            write_synced(self._staged.path_of(name), json.dumps(content, indent=2) + "\n")
        with self._staged.alone():
            self._publish([*self._files, *texts])

    def _publish(self, names: list[str]) -> None:
        if _INDEX in names:  # it comes last, and until then the old one would join old files with new ones
            (self._directory / _INDEX).unlink(missing_ok=True)
        for name in names:
            self._staged.publish(name)
        for path in self._directory.iterdir():  # an earlier export's would be read in place of these, or on top
            if self._is_complete and _OF_A_MODEL.fullmatch(path.name) and path.name not in names:
                path.unlink()


def _is_castable(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_storable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.layout is torch.strided and value.dtype in CODES
