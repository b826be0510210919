"""The manifest: which tensors a checkpoint has, and where their pieces lie."""

import contextlib
import json
import math
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import xxhash
from pydantic import BaseModel, Field, ValidationError, field_validator, model_validator

from zerofit.checkpoint.format import names
from zerofit.checkpoint.format.parts import Part
from zerofit.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT, VERSION = "zerofit checkpoint", 1
REPLACED = "replaced/"
"""Before the name of a weight that the script has taken out of the model, if another has that name now."""

Size = Annotated[int, Field(ge=0)]
Kind = Literal["trainable", "frozen", "buffer", "extra"]
HuggingFaceFile = Literal["config.json", "generation_config.json", "adapter_config.json"]


class Damaged(CheckpointError):
    """A file is missing or is not what was written. An older checkpoint may still serve."""


class Piece(NamedTuple):
    shard: Size
    start: Size
    stop: Size
    offset: Size
    checksum: str


class StoredTensor(BaseModel):
    dtype: str
    shape: list[Size]
    pieces: list[Piece] = []
    parts: list[str] = []
    """In place of pieces, the keys of the tensor-parallel parts that it was saved in."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class ShardEntry(BaseModel):
    name: str
    size: Size
    header_size: Size
    header_checksum: str


class ModelEntry(BaseModel):
    """A key of the model's state_dict. Tied names have the same `tensor`; extra state has none."""

    kind: Kind
    tensor: str | None = None


class LeftOut(BaseModel):
    dtype: str
    shape: list[Size]
    checksum: str


class OptimizerEntry(BaseModel):
    types: list[str]
    groups: list[list[str]]
    state: dict[str, Any] = {}


class View(BaseModel):
    """`as_strided` of another recipe's elements in row-major order."""

    of: "Recipe"
    shape: list[Size]
    strides: list[Size]
    offset: Size


class Concatenation(BaseModel):
    parts: list["Recipe"] = Field(min_length=1)
    dim: Size


class Zeros(BaseModel):
    zeros: list[Size]
    """The shape."""


Recipe = str | View | Concatenation | Zeros
"""How an exported tensor is made from the model's. A string is a name in the state_dict, and stands for that tensor."""


class HuggingFace(BaseModel):
    files: dict[HuggingFaceFile, dict[str, Any]] = {}
    adapter: dict[str, str] = {}
    """PEFT's key for each of the adapter's tensors, with the model's name for it."""
    tensors: dict[str, Recipe] = {}
    """What `save_pretrained` writes, by its keys. Without any, an export has the model's own names."""
    code: dict[str, str] = {}
    """The source files of a model that brings its own code, by name."""

    @field_validator("code")
    @classmethod
    def _are_modules(cls, code: dict[str, str]) -> dict[str, str]:
        if odd := [name for name in code if not (is_plain_name(name) and name.endswith(".py"))]:
            raise ValueError(f"{odd[0]!r} is not the name of a Python file inside a folder")
        return code


class Manifest(BaseModel):
    tag: str
    saved_at: str
    saved_by: str
    global_steps: Size
    shards: list[ShardEntry] = Field(min_length=1)
    tensors: dict[str, StoredTensor]
    model: dict[str, ModelEntry]
    packed: list[str] = []
    """The names in `model` of the parts of quantised weights."""
    left_out: dict[str, LeftOut] = {}
    optimizer: OptimizerEntry | None = None
    scheduler: str | None = None
    hugging_face: HuggingFace = HuggingFace()
    states: dict[str, dict[str, Any]] = {}

    @model_validator(mode="after")
    def _is_whole(self) -> "Manifest":
        for key, tensor in self.tensors.items():
            if tensor.parts:
                self._check_parts(key, tensor)
                continue
            edges = [0, *(edge for piece in tensor.pieces for edge in (piece.start, piece.stop)), tensor.size]
            if edges[::2] != edges[1::2] or edges != sorted(edges):
                raise ValueError(f"the pieces of {key} do not cover it")
            if any(piece.shard >= len(self.shards) for piece in tensor.pieces):
                raise ValueError(f"a piece of {key} lies in no shard")
        for name, entry in self.model.items():
            if entry.tensor not in self.tensors and entry.tensor not in self.left_out and entry.kind != "extra":
                raise ValueError(f"{name} has no tensor")
        return self

    def _check_parts(self, key: str, tensor: StoredTensor) -> None:
        covered = 0
        for name in sorted(tensor.parts, key=lambda name: ((part := Part.named(name)) and part.columns.start) or 0):
            part, stored = Part.named(name), self.tensors.get(name)
            is_next = part and (part.full, part.shape, part.columns.start * part.rows) == (key, tensor.shape, covered)
            if not (is_next and part and stored and not stored.parts and stored.size == len(part.columns) * part.rows):
                raise ValueError(f"{name} is not a part of {key}")
            covered += stored.size
        if covered != tensor.size:
            raise ValueError(f"the parts of {key} do not cover it")

    def text(self) -> str:
        content = {"format": FORMAT, "version": VERSION, **self.model_dump(mode="json")}
        return json.dumps({"checksum": _checksum_of(content), **content}, separators=(",", ":"))


def _checksum_of(content: dict[str, Any]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())


def is_plain_name(name: str) -> bool:
    """Whether it names an entry of a folder, and so cannot lead out of it."""
    return bool(name) and name.isprintable() and not name.startswith(".") and not {"/", "\\"} & set(name)


def read_text(folder: Path) -> str:
    try:
        text = (folder / MANIFEST).read_text("ascii", "replace")
    except OSError as error:
        if next(folder.glob("*_model_states.pt"), None):
            raise CheckpointError(
                f"{folder} is a DeepSpeed checkpoint. Convert it with `zerofit checkpoint import SOURCE DEST`, and "
                "load DEST."
            ) from None
        raise Damaged(f"{folder / MANIFEST} cannot be read ({error.strerror}).") from None
    # Where files cannot be renamed it is a copy of the staged one, and a kill may have cut that short.
    for path, serial in names.serials_in(folder, names.STAGED).items():
        if path.name == names.staged_name(serial, MANIFEST):
            with contextlib.suppress(OSError):
                if (whole := path.read_text("ascii", "replace")).startswith(text):
                    return whole
    return text


def parse(text: str, folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        raise Damaged(f"{path} is damaged: it is not JSON.") from None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise Damaged(f"{path} is not the manifest of a zerofit checkpoint.")
    if isinstance(version := content.get("version"), int) and version > VERSION:
        raise CheckpointError(
            f"{path} has the newer format version {version}, and this zerofit reads up to {VERSION}. Upgrade zerofit."
        )
    try:
        manifest = Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise Damaged(f"{path} is damaged: {'.'.join(map(str, first['loc']))} {first['msg']}.") from None
    if outside := [shard.name for shard in manifest.shards if not is_plain_name(shard.name)]:
        raise Damaged(f"{path} points outside its folder, to {outside[0]!r}.")
    if content.pop("checksum", None) != _checksum_of(content):
        raise Damaged(f"{path} is damaged: its checksum does not match.")
    return manifest


def read(folder: Path) -> Manifest:
    return parse(read_text(folder), folder)
