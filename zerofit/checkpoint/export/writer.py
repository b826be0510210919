"""The files of an export: which tensors go into which, and how they get their names."""

import json
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.export.contents import Contents, Output, Source, check_cast
from zerofit.checkpoint.export.recipes import Read
from zerofit.checkpoint.format.tensor_file import CODES, TensorFile, bytes_of, dtype_name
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


class _Entry(NamedTuple):
    name: str
    output: Output
    file: TensorFile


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


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """Each part of a composite model may name a type of its own."""
    parts = {key: _with_dtype(part, dtype) for key, part in config.items() if _is_model_config(part)}
    return config | parts | ({"dtype": dtype} if "dtype" in config else {})


def _is_model_config(value: Any) -> bool:
    return isinstance(value, dict) and "model_type" in value


class Export:
    """Files get their names only when all are complete."""

    def __init__(self, directory: Path, source: Source, dtype: torch.dtype | None, exclude_frozen: bool) -> None:
        self._directory, self._hugging_face = directory, source.hugging_face
        self._contents = contents = Contents(source, dtype)
        if dropped := [name for name in source.extra if name not in contents.extra]:
            _log.warning("zerofit: safetensors holds only tensors, so the export lacks %s.", some_of(dropped))
        if unsaved := [name for name in source.hugging_face.adapter.values() if name not in contents.keys]:
            _log.warning(
                "zerofit: the adapter lacks %s, since the checkpoint was saved without frozen weights. If those "
                "embeddings were resized, export from the engine, or save with the frozen weights.",
                some_of(unsaved),
            )
        self._is_complete = not exclude_frozen or all(entry.kind != "frozen" for entry in source.entries.values())
        self._outputs = self._outputs_by_file()
        self._files: dict[str, TensorFile] = {}
        self._staged, self._entries = StagedFiles(directory), list[_Entry]()
        for name, outputs in self._outputs.items():
            if odd := [key for key, output in outputs.items() if output.dtype not in CODES]:
                raise CheckpointError(f"safetensors has no type for {some_of(odd)}. Use engine.full_state_dict().")
            specs = {key: output.spec for key, output in outputs.items()}
            self._files[name] = file = TensorFile(self._staged.path_of(name), specs)
            self._entries += [_Entry(key, outputs[key], file) for key in file.offsets]

    def _outputs_by_file(self) -> dict[str, dict[str, Output]]:
        adapter = {_ADAPTER: outputs} if (outputs := self._contents.adapter()) else {}
        if not self._is_complete:
            return adapter or {_PARTIAL: self._contents.without_frozen()}
        model = self._contents.whole_model()
        files = _split(list(model), [output.spec.nbytes for output in model.values()])
        return {file: {name: model[name] for name in names} for file, names in files.items()} | adapter

    @property
    def needs(self) -> list[list[str]]:
        """For each tensor, in the files' order, the keys that it is made from."""
        keys = self._contents.keys
        return [[keys[name] for name in entry.output.tensor.sources if name in keys] for entry in self._entries]

    def write(self, readers: Iterator[Read]) -> None:
        """`readers` gives one for each item of `needs`, which can read those keys."""
        try:
            self._staged.open()
            for entry in self._entries:
                self._write_tensor(entry, next(readers))
            self._finish()
        finally:
            for file in self._files.values():
                file.close()
            self._staged.close()

    def _write_tensor(self, entry: _Entry, read_key: Read) -> None:
        def read(name: str, start: int, stop: int) -> Tensor:
            if name in self._contents.extra:
                return self._contents.extra[name].detach().reshape(-1)[start:stop]
            return read_key(self._contents.keys[name], start, stop)

        offset = entry.file.offsets[entry.name]
        for window in entry.output.tensor.windows(read):
            for part in window.split(_CAST_AT_ONCE):
                cast = dense(part.to("cpu", entry.output.dtype))
                check_cast(entry.name, part, cast)
                entry.file.write(offset, bytes_of(cast))
                offset += cast.nbytes

    def _finish(self) -> None:
        texts = {} if _PARTIAL in self._files else self._texts()
        for file in self._files.values():
            file.finish()
        for name, text in texts.items():
            write_synced(self._staged.path_of(name), text)
        with self._staged.alone():
            self._publish([*self._files, *texts])

    def _texts(self) -> dict[str, str]:
        """The files beside the tensors."""
        contents: dict[str, Any] = {name: dict(content) for name, content in self._hugging_face.files.items()}
        if "config.json" in contents and (dtype := self._contents.main_dtype):
            contents["config.json"] = _with_dtype(contents["config.json"] | {"dtype": None}, dtype_name(dtype))
        if len(parts := [file for file in self._files if file != _ADAPTER]) > 1:
            size = sum(output.spec.nbytes for file in parts for output in self._outputs[file].values())
            places = {name: file for file in parts for name in self._outputs[file]}
            contents[_INDEX] = {"metadata": {"total_size": size}, "weight_map": places}
        texts = {name: json.dumps(content, indent=2) + "\n" for name, content in contents.items()}
        return self._hugging_face.code | texts

    def _publish(self, names: list[str]) -> None:
        if _INDEX in names:  # it comes last, and until then the old one would join old files with new ones
            (self._directory / _INDEX).unlink(missing_ok=True)
        for name in names:
            self._staged.publish(name)
        for path in self._directory.iterdir():  # an earlier export's would be read in place of these, or on top
            if self._is_complete and _OF_A_MODEL.fullmatch(path.name) and path.name not in names:
                path.unlink()
