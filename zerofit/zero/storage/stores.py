"""A store is a one-dimensional array in some tier: on the device, in host memory, or on disk."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.device import CPU, Device, Tier, Transfer, allocate
from zerofit.phases import Phases
from zerofit.zero.plan.layout import SECTOR, round_up
from zerofit.zero.plan.memory_plan import BOUNCE_BYTES, RING_BUFFERS, RingPurpose
from zerofit.zero.storage.ring import Ring
from zerofit.zero.storage.swap import SwapFile, whole_sectors


class Tiers:
    """Where one engine's stores come from."""

    def __init__(
        self, device: Device, swap: SwapFile | None, *, pinned: bool, weights_swap: SwapFile | None = None
    ) -> None:
        """`weights_swap` is for the compute weights, if they have a folder of their own."""
        self.device, self.swap, self._pinned = device, swap, pinned
        self.weights_swap = weights_swap or swap
        self.rings: dict[RingPurpose, Ring] = {}
        self.phases = Phases()

    def memory(self, size: int, dtype: torch.dtype, tier: Tier) -> Tensor:
        if tier == "host":
            return self.device.allocate_host(size, dtype, pinned=self._pinned)
        return allocate(size, dtype, self.device.compute)

    def new(self, size: int, dtype: torch.dtype, tier: Tier, *, is_weights: bool = False) -> "Store":
        if tier == "disk":
            swap = self.weights_swap if is_weights else self.swap
            assert swap
            return DiskStore(self, swap, size, dtype)
        return MemoryStore(self, self.memory(size, dtype, tier), tier)

    def holding(self, values: Tensor, dtype: torch.dtype, tier: Tier, *, is_weights: bool = False) -> "Store":
        store = self.new(values.numel(), dtype, tier, is_weights=is_weights)
        store.write(0, values.to(dtype)).wait()
        return store

    def on_device(self, tensor: Tensor) -> "Store":
        return MemoryStore(self, tensor, "device")

    def close(self) -> None:
        for swap in filter(None, {self.swap, self.weights_swap}):
            swap.close()
        self.rings.clear()

    def open_ring(self, purpose: RingPurpose, size: int) -> Ring:
        with torch.inference_mode(False):  # it outlives an evaluation
            self.rings[purpose] = Ring([self.memory(size, torch.uint8, "host") for _ in range(RING_BUFFERS)])
        return self.rings[purpose]

    def bounce(self) -> Ring:
        """The plan has none for a CPU, where only an odd tensor that is not aligned needs it."""
        return self.rings.get("bounce") or self.open_ring("bounce", BOUNCE_BYTES)


class _Write(NamedTuple):
    start: int
    stop: int
    transfer: Transfer


class Store(ABC):
    """A transfer waits for the earlier writes that it overlaps, so callers only mind their own buffers."""

    memory: Tensor | None = None

    def __init__(self, tiers: Tiers, size: int, dtype: torch.dtype, tier: Tier) -> None:
        self._tiers, self.size, self.dtype, self.tier = tiers, size, dtype, tier
        self._writes: list[_Write] = []

    @abstractmethod
    def _start(self, start: int, tensor: Tensor, *, writes: bool) -> Transfer: ...

    @property
    def compute_device(self) -> torch.device:
        return self._tiers.device.compute

    @property
    def nbytes(self) -> int:
        """For memory that of its storage, so that a small view that keeps a large buffer alive counts for all."""
        return self.size * self.dtype.itemsize if self.memory is None else self.memory.untyped_storage().nbytes()

    def _start_watched(self, start: int, tensor: Tensor, *, writes: bool) -> Transfer:
        phases = self._tiers.phases
        if self.tier == "device" or not phases.is_watched("offload"):
            return self._start(start, tensor, writes=writes)
        with phases.during("offload"):
            transfer = self._start(start, tensor, writes=writes)
        transfer.wait_inside(lambda: phases.during("offload"))
        return transfer

    def _wait_for_writes(self, start: int, stop: int) -> None:
        if not self._writes:
            return
        for write in [write for write in self._writes if write.start < stop and start < write.stop]:
            self._writes.remove(write)
            write.transfer.wait()

    def read(self, start: int, target: Tensor) -> Transfer:
        self._wait_for_writes(start, start + target.numel())
        return self._start_watched(start, target, writes=False)

    def write(self, start: int, values: Tensor) -> Transfer:
        self._wait_for_writes(start, start + values.numel())
        transfer = self._start_watched(start, values, writes=True)
        if not transfer.is_over:
            self._writes.append(_Write(start, start + values.numel(), transfer))
        return transfer

    def write_all(self, values: Tensor) -> None:
        """It returns when `values` is free again."""
        if self.tier == "device" and self.memory is not None:
            self.memory.copy_(values)  # which does nothing where the two are one
        else:
            self.write(0, values).wait()

    def memory_in(self, tier: Tier) -> Tensor | None:
        """The array itself, if it lies in that tier."""
        if tier != self.tier:
            return None
        self._wait_for_writes(0, self.size)
        return self.memory

    def load(self, tier: Tier = "device") -> Tensor:
        """All of it. Where the store lies in `tier` this is its own memory, at no cost, and elsewhere a slow copy."""
        if (memory := self.memory_in(tier)) is not None:
            return memory
        device = CPU if tier == "host" else self.compute_device
        copy = allocate(self.size, self.dtype, device)
        self.read(0, copy).wait()
        return copy

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        values = self.load()
        yield values
        if values is not self.memory:
            self.write(0, values).wait()

    def load_span(self, span: slice) -> Tensor:
        """On the device: a view of the store, or a copy."""
        start, window = self._window(span)
        return window[span.start - start : span.stop - start]

    @contextmanager
    def editing_span(self, span: slice) -> Iterator[Tensor]:
        start, window = self._window(span)
        yield window[span.start - start : span.stop - start]
        if window is not self.memory:
            self.write(start, window).wait()

    def _window(self, span: slice) -> tuple[int, Tensor]:
        """Values around the span, which a disk can transfer, and where they begin."""
        if (memory := self.memory_in("device")) is not None:
            return 0, memory
        start, stop = span.start - span.start % SECTOR, min(round_up(span.stop, SECTOR), self.size)
        window = allocate(stop - start, self.dtype, self.compute_device)
        self.read(start, window).wait()
        return start, window


class MemoryStore(Store):
    memory: Tensor

    def __init__(self, tiers: Tiers, memory: Tensor, tier: Tier) -> None:
        super().__init__(tiers, memory.numel(), memory.dtype, tier)
        self.memory = memory

    def relocate(self, memory: Tensor, tier: Tier) -> None:
        """`memory` has its values. Whoever has kept a view of the old memory must drop it."""
        self.memory, self.tier = memory, tier

    def _start(self, start: int, tensor: Tensor, *, writes: bool) -> Transfer:
        part = self.memory[start : start + tensor.numel()]
        if part.data_ptr() == tensor.data_ptr():
            return Transfer()
        device = self._tiers.device
        return device.copy(part, tensor) if writes else device.copy(tensor, part)


@dataclass
class _Ahead:
    values: Tensor
    transfer: Transfer
    """The last that uses them: the disk's, and then the copy to whoever reads them."""


class DiskStore(Store):
    """Transfers begin at a sector. They end at one too, or at the end of the store."""

    def __init__(self, tiers: Tiers, swap: SwapFile, size: int, dtype: torch.dtype) -> None:
        super().__init__(tiers, size, dtype, "disk")
        self._swap, self._offset = swap, swap.claim(size * dtype.itemsize)
        self._ahead: _Ahead | None = None

    def read_ahead(self, buffer: Tensor) -> Transfer:
        """If the next transfer is a read of everything, it comes from this host buffer. The wait takes that back."""
        self._ahead = None
        self._ahead = ahead = _Ahead(buffer, self.read(0, buffer))

        def take_back() -> None:
            if self._ahead is ahead:
                self._ahead = None
            ahead.transfer.wait()

        return Transfer(take_back)

    def _start(self, start: int, tensor: Tensor, *, writes: bool) -> Transfer:
        offset, device = self._offset + start * self.dtype.itemsize, self._tiers.device
        ahead, self._ahead = self._ahead, None
        if ahead and not writes and tensor.numel() == self.size:
            ahead.transfer.wait()
            ahead.transfer = device.copy(tensor, ahead.values)
            return ahead.transfer
        if device.is_host(tensor) and not (tensor.data_ptr() % SECTOR or tensor.nbytes % SECTOR):
            return self._swap.start(offset, tensor, writes=writes)
        # The disk cannot reach this memory, so it goes through buffers that the disk can.
        bounce, move = self._tiers.bounce(), self._write_through if writes else self._read_through
        parts = enumerate(tensor.view(torch.uint8).split(bounce.size))
        return Transfer.of_all(
            [bounce.lend(functools.partial(move, offset + at * bounce.size, part)) for at, part in parts]
        )

    def _write_through(self, offset: int, source: Tensor, buffer: Tensor) -> Transfer:
        self._tiers.device.copy(buffer[: len(source)], source).wait()
        return self._swap.start(offset, buffer[: whole_sectors(len(source))], writes=True)

    def _read_through(self, offset: int, target: Tensor, buffer: Tensor) -> Transfer:
        reading = self._swap.start(offset, buffer[: whole_sectors(len(target))], writes=False)
        return Transfer(lambda: reading.then(lambda: self._tiers.device.copy(target, buffer[: len(target)])).wait())


class Stored(NamedTuple):
    """Stands in the optimizer's state for a tensor that lies in a store between steps."""

    store: Store
    span: slice
    shape: torch.Size

    def load(self, tier: Tier = "device") -> Tensor:
        values = self.store.load_span(self.span) if tier == "device" else self.store.load(tier)[self.span]
        return values.view(self.shape)

    def save(self, values: Tensor) -> None:
        with self.store.editing_span(self.span) as stored:
            stored.copy_(values.reshape(-1))
