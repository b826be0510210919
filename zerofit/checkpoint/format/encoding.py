"""Python values as JSON, and back, with no pickle. What JSON lacks is an object with one key, such as "$tuple"."""

import argparse
import base64
import io
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.checkpoint.format import objects
from zerofit.checkpoint.format.tensor_file import bytes_of, dtype_name, dtype_named
from zerofit.device import dense
from zerofit.errors import CheckpointError
from zerofit.low_precision import wrappers

Keep = Callable[[Any], str]
"""Puts a tensor into a shard, and gives its key."""

_MAX_DEPTH = 100


def _to_text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _to_array(fields: list[Any]) -> Any:
    return np.frombuffer(fields[2], np.dtype(fields[0])).reshape(fields[1]).copy()


def _to_scalar(fields: list[Any]) -> Tensor:
    return torch.frombuffer(bytearray(fields[1]), dtype=dtype_named(fields[0])).reshape(())


def _pairs(mapping: Any) -> list[list[Any]]:
    return [list(pair) for pair in mapping.items()]


# By name: the exact type, how to take it apart into simpler values, and how to put it together again.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "float": (float, repr, float),
    "complex": (complex, repr, complex),
    "bytes": (bytes, _to_text, base64.b64decode),
    "bytearray": (bytearray, bytes, bytearray),
    "bytes_io": (io.BytesIO, io.BytesIO.getvalue, io.BytesIO),
    "tuple": (tuple, list, tuple),
    "set": (set, list, set),
    "frozenset": (frozenset, list, frozenset),
    "deque": (deque, lambda queue: [list(queue), queue.maxlen], lambda fields: deque(*fields)),
    "dict": (dict, _pairs, dict),
    "ordered_dict": (OrderedDict, _pairs, OrderedDict),
    "counter": (Counter, dict, Counter),
    "path": (type(Path()), str, Path),
    "namespace": (argparse.Namespace, vars, lambda fields: argparse.Namespace(**fields)),
    "simple_namespace": (SimpleNamespace, vars, lambda fields: SimpleNamespace(**fields)),
    "size": (torch.Size, list, torch.Size),
    "dtype": (torch.dtype, dtype_name, dtype_named),
    "device": (torch.device, str, torch.device),
    "array": (np.ndarray, lambda array: [array.dtype.str, list(array.shape), array.tobytes()], _to_array),
    "number": (np.generic, lambda number: np.asarray(number), lambda array: array[()]),
}
_NAMES = {cls: name for name, (cls, _, _) in _TYPES.items()}


def encode(
    value: Any, where: str, keep: Keep, tensor_types: tuple[type, ...] = (), owner: type | None = None, depth: int = 0
) -> Any:
    """`where` names the value in an error. Values of `tensor_types` go to `keep`, as tensors do. `owner` is the class
    of the optimizer whose state this is, if it is that."""

    def inner(item: Any, step: str = "") -> Any:
        return encode(item, where + step, keep, tensor_types, owner, depth + 1)

    cls = np.generic if isinstance(value, np.generic) else dict if type(value) is defaultdict else type(value)
    if depth > _MAX_DEPTH:
        raise CheckpointError(f"{where[:80]}... contains itself, or is nested too deeply to be saved.")
    if value is None or cls in (bool, int, str) or (cls is float and math.isfinite(value)):
        return value
    if cls is list:
        return [inner(item, f"[{index}]") for index, item in enumerate(value)]
    if cls is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: inner(item, f"[{key!r}]") for key, item in value.items()}
    if isinstance(value, Tensor) and value.layout in (torch.sparse_coo, torch.sparse_csr):
        entries = value.detach().to_sparse_coo().coalesce()
        return {"$sparse": inner([entries.indices(), entries.values(), list(value.shape), value.is_sparse])}
    if isinstance(value, Tensor) and torch_internals.is_plain(value) and not value.dim():
        scalar = dense(value.detach().cpu())
        return {"$scalar": inner([dtype_name(value.dtype), bytes(bytes_of(scalar))])}
    if isinstance(value, tensor_types) or (isinstance(value, Tensor) and torch_internals.is_plain(value)):
        return {"$tensor": keep(value)}
    if cls in _NAMES and not (cls in (np.ndarray, np.generic) and value.dtype.kind in "OV"):
        return {f"${_NAMES[cls]}": inner(_TYPES[_NAMES[cls]][1](value))}
    if owner and wrappers.is_wrapper(value) and objects.is_wrapper_of(cls, owner):
        outline, parts = wrappers.take_apart(value)
        return {"$wrapper": inner([cls.__module__, cls.__qualname__, parts, *outline[1:]])}
    if owner and objects.can_be_kept(value, owner):
        return {"$object": inner([cls.__module__, cls.__qualname__, dict(vars(value))])}
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold, because loading one never runs code. "
        "Use numbers, strings, lists, dicts, plain tensors and arrays, such as its state_dict() or vars()."
        + (objects.ADVICE if owner else "")
    )


def decode(value: Any, fetch: Callable[[str], Any], owner: type | None = None) -> Any:
    """`fetch` gives the tensor for a key."""
    if isinstance(value, list):
        return [decode(item, fetch, owner) for item in value]
    if not isinstance(value, dict):
        return value
    if not (name := next(iter(value), "")).startswith("$"):
        return {key: decode(item, fetch, owner) for key, item in value.items()}
    fields = decode(value[name], fetch, owner)
    if name == "$tensor":
        return fetch(fields)
    if name == "$scalar":
        return _to_scalar(fields)
    if name == "$object" and owner:
        return objects.make(*fields, owner=owner)
    if name == "$wrapper" and owner:
        return objects.make_wrapper(*fields, owner=owner)
    if name == "$sparse":
        entries = torch.sparse_coo_tensor(*fields[:3], device="cpu", check_invariants=True).coalesce()
        return entries if fields[3] else entries.to_sparse_csr()
    if name[1:] not in _TYPES:
        raise CheckpointError(f"The checkpoint has a value of the unknown type {name!r}. Upgrade zerofit.")
    return _TYPES[name[1:]][2](fields)
