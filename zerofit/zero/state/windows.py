"""This rank's share of a sharded array or a tensor, a bounded window at a time, whatever tier they lie in."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.device import dense
from zerofit.ops import fallback
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Tiers

# A whole number of sectors in any dtype.
WINDOW = 1 << 21


class Extent(NamedTuple):
    """Consecutive elements of the tensor `key`, from `start` on, that lie at `span` in a store."""

    key: str
    shape: tuple[int, ...]
    start: int
    span: slice

    @property
    def stop(self) -> int:
        return int(self.start + self.span.stop - self.span.start)


@dataclass
class KeyedStore:
    """A store, with the extents in it that a checkpoint saves or loads."""

    store: Store
    extents: list[Extent]
    rounded: Store | None = None
    """As in a `ShardedArray`."""

    @classmethod
    def of_array(cls, flat: Flat, array: ShardedArray, keys: Mapping[int, str]) -> "KeyedStore":
        """This rank's shard of the parameters at some positions."""
        extents = [
            Extent(key_of_part(flat, position, keys[position]), tuple(flat.shapes[position]), in_parameter.start, span)
            for position, in_parameter, span in array.fragments()
            if position in keys
        ]
        return cls(array.store, extents, array.rounded)

    @classmethod
    def of_tensor(cls, key: str, tensor: Tensor, tiers: Tiers) -> "KeyedStore":
        """Writes reach the tensor if it is contiguous."""
        store = tiers.on_device(dense(tensor.detach()).view(-1))
        return cls(store, [Extent(key, tuple(tensor.shape), 0, slice(0, store.size))])

    def windows(self) -> Iterator[tuple[slice, list[Extent]]]:
        """Each window that holds some extents, with their parts in it. Those spans count from the window's start."""
        for start in range(0, self.store.size, WINDOW):
            stop, parts = min(start + WINDOW, self.store.size), []
            for key, shape, begins, span in self.extents:
                first, last = max(span.start, start), min(span.stop, stop)
                if first < last:
                    parts.append(Extent(key, shape, begins + first - span.start, slice(first - start, last - start)))
            if parts:
                yield slice(start, stop), parts


def key_of_part(flat: Flat, position: int, key: str) -> str:
    """In a checkpoint, for what this rank's part has of the tensor `key`."""
    split = flat.splits[position]
    return split.key_of(key) if split else key


class Windows:
    """Shows stores in host memory: in place if they lie there, else through buffers that it reuses."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self._buffers: dict[bool, Tensor] = {}

    def read(self, keyed: KeyedStore) -> Iterator[tuple[Extent, Tensor]]:
        """Each part is valid until the next is asked for."""
        for window, parts in keyed.windows():
            values = self._open(keyed, window)
            yield from ((part, values[part.span]) for part in parts)

    def edit(self, keyed: KeyedStore) -> Iterator[tuple[Extent, Tensor]]:
        for window, parts in keyed.windows():
            values = self._open(keyed, window)
            yield from ((part, values[part.span]) for part in parts)
            keyed.store.write(window.start, values).wait()
            if keyed.rounded:
                rounded = self._buffer(keyed.rounded, window, is_rounded=True).copy_(values)
                keyed.rounded.write(window.start, rounded).wait()

    def _open(self, keyed: KeyedStore, window: slice) -> Tensor:
        values = self._on_host(keyed.store, window, is_rounded=False)
        if keyed.rounded:
            fallback.adopt_written_weights(values, self._on_host(keyed.rounded, window, is_rounded=True))
        return values

    def _on_host(self, store: Store, window: slice, is_rounded: bool) -> Tensor:
        memory = store.memory_in(store.tier)
        if memory is not None and self._tiers.device.is_host(memory):
            return memory[window]
        store.read(window.start, values := self._buffer(store, window, is_rounded)).wait()
        return values

    def _buffer(self, store: Store, window: slice, is_rounded: bool) -> Tensor:
        size = WINDOW * store.dtype.itemsize
        if is_rounded not in self._buffers or len(self._buffers[is_rounded]) < size:
            self._buffers[is_rounded] = self._tiers.memory(size, torch.uint8, "host")
        return self._buffers[is_rounded].view(store.dtype)[: window.stop - window.start]
