"""Reads a pickle as data. Nothing that it names is imported or called.

There are two passes. The first notes each call that the pickle asks for, and makes none. The second builds the values
that it knows from those notes, and leaves a `Foreign` in place of any other.
"""

import argparse
import pickle
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

PERSISTENT = "persistent id"
"""Stands for a class's name where the pickle refers to something outside itself."""


@dataclass(frozen=True, eq=False)
class Foreign:
    """An object of a class that is not known here, or such a class or function itself."""

    name: str
    contents: Any = None
    """Its items, or else its attributes, or else the arguments that it was made from."""


class Call:
    """What the pickle would have done to make one object. Each name in it gets a subclass of its own."""

    name = "a method"
    args: Any
    state: Any
    items: Any
    pairs: Any

    def __new__(cls, *args: Any, **_keywords: Any) -> "Call":
        call = super().__new__(cls)
        call.args, call.state, call.items, call.pairs = args, None, [], []
        return call

    def __call__(self, *args: Any) -> "Call":
        return Call(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.pairs.append((key, value))

    def append(self, item: Any) -> None:
        self.items.append(item)


Builders = Mapping[str, Callable[[Call], Any]]
"""By a class's or function's name. A builder gets a call whose parts are values already."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Call]:
        return type("Named", (Call,), {"name": f"{_TODAYS_MODULES.get(module, module)}.{name}"})

    def persistent_load(self, saved_id: Any) -> Call:
        call = Call(*saved_id)
        call.name = PERSISTENT
        return call


def _numpy_dtype(call: Call) -> Any:
    if not re.fullmatch(r"[biufcSU]\d+", call.args[0]):  # an array of objects would hold pointers
        return _foreign(call)
    return np.dtype(call.args[0]).newbyteorder(call.state[1])


def _numpy_array(call: Call) -> Any:
    _, shape, dtype, is_fortran, data = call.state
    if not isinstance(dtype, np.dtype):
        return Foreign("numpy.ndarray", data)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C").copy()


def _numpy_number(call: Call) -> Any:
    dtype, data = call.args
    return np.frombuffer(data, dtype)[0] if isinstance(dtype, np.dtype) else _foreign(call)


_TODAYS_MODULES = {
    "__builtin__": "builtins",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "pathlib._local": "pathlib",
}
_BUILDERS: Builders = {
    "builtins.set": lambda call: set(*call.args),
    "builtins.frozenset": lambda call: frozenset(*call.args),
    "builtins.complex": lambda call: complex(*call.args),
    "builtins.bytes": lambda call: b"".join(call.args),
    "builtins.bytearray": lambda call: bytearray().join(call.args),
    "_codecs.encode": lambda call: call.args[0].encode("latin1"),  # how protocol 2 spells bytes
    "collections.OrderedDict": lambda call: OrderedDict(call.pairs),
    "collections.defaultdict": lambda call: dict(call.pairs),
    "collections.Counter": lambda call: Counter(*call.args),
    "collections.deque": lambda call: deque(call.items, *call.args[1:]),
    "argparse.Namespace": lambda call: argparse.Namespace(**call.state or {}),
    "types.SimpleNamespace": lambda call: SimpleNamespace(**call.state or {}),
    "pathlib.PosixPath": lambda call: Path(*call.args),
    "torch.Size": lambda call: torch.Size(*call.args),
    "torch.device": lambda call: torch.device(*call.args),
    "numpy.dtype": _numpy_dtype,
    "numpy._core.multiarray._reconstruct": _numpy_array,
    "numpy._core.multiarray.scalar": _numpy_number,
}


def _foreign(call: Call) -> Foreign:
    if call.pairs or call.items:
        return Foreign(call.name, dict(call.pairs) or call.items)
    if isinstance(call.state, dict) and all(isinstance(name, str) for name in call.state):
        return Foreign(call.name, SimpleNamespace(**call.state))
    if call.state is not None or not call.args:
        return Foreign(call.name, call.state)
    return Foreign(call.name, call.args[0] if len(call.args) == 1 else call.args)  # an enum's value, or a named tuple's


class _Values:
    """The second pass."""

    def __init__(self, builders: Builders) -> None:
        self._builders = {**_BUILDERS, **builders}
        self._built: dict[int, Any] = {}

    def of(self, noted: Any) -> Any:
        if isinstance(noted, type) and issubclass(noted, Call):
            return self._named(noted.name)
        if not isinstance(noted, Call | dict | list | tuple | set | frozenset):
            return noted
        if id(noted) not in self._built:
            self._built[id(noted)] = Foreign("a reference to its own container")
            self._built[id(noted)] = self._build(noted)
        return self._built[id(noted)]

    def _named(self, name: str) -> Any:
        module, _, attribute = name.partition(".")
        dtype = vars(torch).get(attribute) if module == "torch" else None
        return dtype if isinstance(dtype, torch.dtype) else Foreign(name)

    def _build(self, noted: Any) -> Any:
        if isinstance(noted, dict):
            return {self.of(key): self.of(value) for key, value in noted.items()}
        if not isinstance(noted, Call):
            return type(noted)(map(self.of, noted))
        call = Call(*self.of(noted.args))
        call.name, call.state = noted.name, self.of(noted.state)
        call.items, call.pairs = self.of(noted.items), self.of(noted.pairs)
        return self._builders.get(call.name, _foreign)(call)


def read_pickle(file: IO[bytes], builders: Builders | None = None) -> Any:
    """It leaves the file just after the pickle."""
    noted = _Unpickler(file, encoding="utf-8").load()
    return _Values(builders or {}).of(noted)


def without_foreign(value: Any, where: str, found: dict[str, str]) -> Any:
    """With its contents in the place of each foreign object. `found` gets their classes, by where they were."""
    if isinstance(value, Foreign):
        found[where] = value.name
        return without_foreign(value.contents, where, {})
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        fields = {name: without_foreign(item, f"{where}.{name}", found) for name, item in vars(value).items()}
        return type(value)(**fields)
    if isinstance(value, dict):
        entries = ((without_foreign(key, f"a key of {where}", found), item) for key, item in value.items())
        return type(value)({key: without_foreign(item, f"{where}[{key!r}]", found) for key, item in entries})
    if type(value) in (list, tuple, set, frozenset, deque):
        items = [without_foreign(item, f"{where}[{index}]", found) for index, item in enumerate(value)]
        return deque(items, value.maxlen) if isinstance(value, deque) else type(value)(items)
    if isinstance(value, np.dtype):
        return without_foreign(Foreign("numpy.dtype", value.name), where, found)
    return value
