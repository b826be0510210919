"""Tells datasets of one length apart by what they hold in memory.

It loads no sample: that may be slow, draw random numbers, or open files that a worker must open for itself.
"""

import numbers
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

_SAMPLES = 16
_MOST_ITEMS = 16
_DEPTH = 4


class Fingerprint(NamedTuple):
    samples: list[str]
    """A digest of each array or list that has numbers for every sample."""
    labels: list[str]
    """Digests of class names, paths and other text. The same data may have others in another run."""

    def shared_with(self, other: "Fingerprint") -> int:
        return len({*self.samples, *self.labels} & {*other.samples, *other.labels})

    def rules_out(self, other: "Fingerprint") -> bool:
        return bool(self.samples and other.samples) and set(self.samples).isdisjoint(other.samples)


def fingerprint_of(dataset: Any, length: int | None) -> Fingerprint:
    samples, labels = set(), set()
    for part in _parts(dataset, length, _DEPTH):
        values = [part] if isinstance(part, str) else list(_values(part, _DEPTH))
        if figures := [value for value in values if not isinstance(value, str)]:
            samples.add(_digest(figures))
        if texts := [value for value in values if isinstance(value, str)]:
            labels.add(_digest(texts))
    return Fingerprint(sorted(samples), sorted(labels))


def _digest(values: list[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(values).encode())


def _is_array(value: Any) -> bool:
    if type(value) in (Tensor, torch.nn.Parameter):
        return value.layout is torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
    return isinstance(value, np.ndarray)


def _parts(value: Any, length: int | None, depth: int) -> Iterator[Any]:
    """The text in a dataset's fields, and the arrays and lists that have an item for each sample."""
    is_list = type(value) in (list, tuple, range)
    holds_samples = is_list or (_is_array(value) and value.ndim > 0)
    if isinstance(value, str | bool | os.PathLike):
        yield str(value)
    elif holds_samples and length in (None, len(value)) and not (type(value) is tuple and depth < _DEPTH):
        yield value
    elif depth and (is_list or type(value) is dict):
        for item, _ in zip(value if is_list else value.values(), range(_MOST_ITEMS), strict=False):
            yield from _parts(item, length, depth - 1)
    elif depth == _DEPTH or (depth and isinstance(value, Dataset)):
        yield type(value).__name__
        for field in getattr(value, "__dict__", {}).values():
            yield from _parts(field, length, depth - 1)


def _spread(size: int, count: int) -> list[int]:
    return sorted({(size - 1) * step // (count - 1) for step in range(count)}) if size else []


def _values(value: Any, depth: int) -> Iterator[Any]:
    """A few from all over it. Floats keep two digits, since another device may round the others differently."""
    if isinstance(value, str | os.PathLike):
        yield str(value)
    elif isinstance(value, numbers.Integral):
        yield int(value)
    elif isinstance(value, numbers.Real):
        yield float(f"{float(value):.2g}")
    elif _is_array(value):
        if places := _spread(int(np.prod(value.shape)), _SAMPLES if depth == _DEPTH else 3):
            array = value if value.ndim else value.reshape(1)
            # All at once, since each read waits for a GPU.
            items = array[tuple(axis.tolist() for axis in np.unravel_index(places, tuple(array.shape)))].tolist()
            for item in items:
                yield from _values(item, 0)
    elif depth and type(value) in (list, tuple, range):
        for at in _spread(len(value), _SAMPLES if depth == _DEPTH else 3):
            yield from _values(value[at], depth - 1)
    elif depth and type(value) is dict:
        yield from _values(list(value.values()), depth - 1)
