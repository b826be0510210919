"""This rank's share of named tensors, a bounded window at a time, whatever tier they lie in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.device import dense
from zerofit.ops import fallback
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import MemoryStore, Store, Tiers

# A whole number of sectors in any dtype.
WINDOW = 1 << 21


class Run(NamedTuple):
    """Consecutive elements of the tensor `key`, from `start` on, that lie at `span` in a store."""

    key: str
    shape: tuple[int, ...]
    start: int
    span: slice

    @property
    def stop(self) -> int:
        return int(self.start + self.span.stop - self.span.start)


@dataclass
class Array:
    """A store with the runs that matter in it. Master weights have their 16-bit `copy`, which a user may write."""

    store: Store
    runs: list[Run]
    copy: Store | None = None

    @classmethod
    def of_flat(cls, flat: Flat, store: Store, keys: Mapping[int, str], copy: Store | None = None) -> "Array":
        """The fragments in this rank's shard of the parameters at some positions. The store may cover all shards."""
        offset = flat.shard.start if store.size == flat.layout.size else 0
        runs = [
            Run(
                flat.key_of(at, keys[at]),
                tuple(flat.shapes[at]),
                inside.start,
                slice(offset + span.start, offset + span.stop),
            )
            for at, inside, span in flat.layout.fragments(flat.shard)
            if at in keys
        ]
        return cls(store, runs, copy)

    @classmethod
    def of_weights(cls, flat: Flat, keys: Mapping[int, str]) -> "Array":
        return cls.of_flat(flat, flat.master, keys, flat.weights if flat.has_copy else None)

    @classmethod
    def of_tensor(cls, key: str, tensor: Tensor, tiers: Tiers) -> "Array":
        """Writes reach the tensor if it is contiguous."""
        store = MemoryStore(tiers, dense(tensor.detach()).view(-1), "device")
        return cls(store, [Run(key, tuple(tensor.shape), 0, slice(0, store.size))])

    def windows(self) -> Iterator[tuple[slice, list[Run]]]:
        """Each window that holds some runs, with their parts in it. Those spans count from the window's start."""
        for start in range(0, self.store.size, WINDOW):
            stop, parts = min(start + WINDOW, self.store.size), []
            for key, shape, begins, span in self.runs:
                first, last = max(span.start, start), min(span.stop, stop)
                if first < last:
                    parts.append(Run(key, shape, begins + first - span.start, slice(first - start, last - start)))
            if parts:
                yield slice(start, stop), parts


class Windows:
    """Shows arrays in host memory: in place if they lie there, else through buffers that it reuses."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._buffers: dict[bool, Tensor] = {}

    def read(self, array: Array) -> Iterator[tuple[Run, Tensor]]:
        """Each part is valid until the next is asked for."""
        for window, parts in array.windows():
            values = self._open(array, window)
            yield from ((part, values[part.span]) for part in parts)

    def edit(self, array: Array) -> Iterator[tuple[Run, Tensor]]:
        for window, parts in array.windows():
            values = self._open(array, window)
            yield from ((part, values[part.span]) for part in parts)
            array.store.write(window.start, values).wait()
            if array.copy:
                array.copy.write(window.start, self._buffer(array.copy, window, True).copy_(values)).wait()

    def _open(self, array: Array, window: slice) -> Tensor:
        values = self._on_host(array.store, window, False)
        if array.copy:
            fallback.adopt_written_weights(values, self._on_host(array.copy, window, True))
        return values

    def _on_host(self, store: Store, window: slice, is_copy: bool) -> Tensor:
        memory = store.memory_in(store.tier)
        if memory is not None and self._tiers.device.is_host(memory):
            return memory[window]
        store.read(window.start, values := self._buffer(store, window, is_copy)).wait()
        return values

    def _buffer(self, store: Store, window: slice, is_copy: bool) -> Tensor:
        size = WINDOW * store.dtype.itemsize
        if is_copy not in self._buffers or len(self._buffers[is_copy]) < size:
            self._buffers[is_copy] = self._tiers.memory(size, torch.uint8, "host")
        return self._buffers[is_copy].view(store.dtype)[: window.stop - window.start]
