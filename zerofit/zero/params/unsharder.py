"""Which units have their whole weights on this rank, where weights are sharded.

A unit is *resident* from its gather to its release, and *held* while something that runs needs it. Release is
lazy: a unit that nothing holds goes when the next one is asked for, unless a view of its weights is still alive.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.comm.transports.base import Wait
from zerofit.zero.guard import Guard
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.flat import Flat, Unit
from zerofit.zero.storage.pool import Pools


class Arrival(NamedTuple):
    """A gather that was issued, and that no request has claimed yet."""

    unit: Unit
    buffers: list[Tensor]
    waits: list[Wait]


class _Gather:
    """One unit's gather, as the sequencer sees it."""

    def __init__(self, residency: "Residency", unit: Unit, lead: int) -> None:
        self._residency, self._unit = residency, unit
        self.activity = f"gathering the weights of {unit.name}"
        self.lead: int | None = lead
        self.settle = residency.drop_arrivals

    def issue(self, wanted: bool) -> None:
        self._residency.start_gather(self._unit)

    def is_due(self) -> bool:
        return self._residency.arrival_of(self._unit) is None


class Residency:
    def __init__(self, units: list[Unit], pools: Pools, sequencer: Sequencer, guard: Guard, prefetch: int) -> None:
        self._units, self._pools, self._sequencer, self._guard = units, pools, sequencer, guard
        self._prefetch = prefetch
        self._gathers = [_Gather(self, unit, prefetch) for unit in units]
        self._numbers = [sequencer.register(gather) for gather in self._gathers]
        self._arrivals: list[Arrival] = []
        self._awaited: Unit | None = None
        self._resident: dict[Unit, list[Tensor]] = {}
        self._holds = dict.fromkeys(units, 0)
        self._maybe_written: set[Unit] = set()
        self._clean: dict[Flat, Tensor] = {}
        self.by_storage: dict[int | None, tuple[Unit, Flat]] = {}
        for unit in units:
            self._set_guard(unit, on=True)

    def resident(self) -> list[int]:
        return sorted(unit.index for unit in self._resident)

    def is_held(self, unit: Unit) -> bool:
        return self._holds[unit] > 0

    def fetch(self, unit: Unit, *, prefetch: bool = False) -> None:
        """Make the unit resident. With `prefetch`, also start on the next if this one is already there."""
        needed = unit not in self._resident
        if not unit.flats or not (needed or prefetch):
            return
        self.release(other for other in self._resident if other is not unit and other.index != ROOT)
        self._awaited = unit if needed else None
        try:
            self._sequencer.request(self._numbers[unit.index], needed)
        finally:
            self._awaited = None
        if needed:
            self._claim(unit)

    def fetch_together(self, units: Iterable[Unit]) -> None:
        """Gather at a meeting, where all ranks name the same units. Those that are resident are refreshed."""
        for unit in units:
            if unit in self._resident:
                self._finish(self._gather(unit, self._resident[unit], exact=True))
            else:
                self._bind(self._gather(unit, self._borrow(unit, briefly=False), exact=True))

    def hold(self, unit: Unit, *, may_write: bool) -> None:
        """For a resident unit."""
        self._holds[unit] += 1
        if self._holds[unit] == 1:
            self._set_guard(unit, on=False)
        if may_write and unit not in self._maybe_written:
            self._maybe_written.add(unit)
            for flat in unit.flats:
                # Writing offloaded weights back after every forward pass would cost as much as fetching them.
                if (pool := self._pools.find(flat.plan, "clean")) and flat.whole is not None:
                    self._clean[flat] = pool.take(flat.layout.shard_size).copy_(flat.whole[flat.shard])

    def let_go(self, unit: Unit) -> None:
        self._holds[unit] -= 1
        if not self._holds[unit]:
            self._set_guard(unit, on=True)

    @contextmanager
    def holding(self, unit: Unit, *, prefetch: bool = False) -> Iterator[None]:
        self.fetch(unit, prefetch=prefetch and not self.is_held(unit))
        self.hold(unit, may_write=True)
        try:
            yield
        finally:
            self.let_go(unit)

    def release(self, units: Iterable[Unit]) -> None:
        """Release those of the resident units that nothing holds or looks into."""
        for unit in list(units):
            if self._holds[unit] or any(flat.has_outside_views() for flat in unit.flats):
                continue
            self._keep_writes(unit)
            with torch_internals.unguarded():
                for flat, buffer in zip(unit.flats, self._resident.pop(unit), strict=True):
                    assert flat.whole is not None
                    del self.by_storage[torch_internals.storage_id(flat.whole)]
                    flat.unbind()
                    self._pools.of(flat.plan, "gather").give(buffer)

    def release_all(self) -> list[int]:
        """Bring the shards up to date and release what can be. Gives the units that stay."""
        self.release(self._resident)
        for unit in self._resident:
            self._maybe_written.add(unit)  # through a view, at any time
            self._keep_writes(unit)
        return self.resident()

    @contextmanager
    def unguarded(self) -> Iterator[None]:
        """For the optimizer, whose parameters stand for their shards."""
        for unit in self._units:
            self._set_guard(unit, on=False)
        try:
            yield
        finally:
            for unit in self._units:
                self._set_guard(unit, on=not self._holds[unit])

    def start_gather(self, unit: Unit) -> None:
        # What other ranks ask for, and wrong guesses, must not pile up: the oldest make room.
        awaited = self.arrival_of(self._awaited) if self._awaited else None
        spare = [arrival for arrival in self._arrivals if arrival is not awaited]
        room = self._prefetch - (unit is not self._awaited or awaited is not None)
        for arrival in spare[: max(0, len(spare) - max(room, 0))]:
            self._drop(arrival)
        self._arrivals.append(self._gather(unit, self._borrow(unit), exact=False))

    def arrival_of(self, unit: Unit) -> Arrival | None:
        return next((arrival for arrival in self._arrivals if arrival.unit is unit), None)

    def drop_arrivals(self) -> None:
        while self._arrivals:
            self._drop(self._arrivals[0])

    def _borrow(self, unit: Unit, *, briefly: bool = True) -> list[Tensor]:
        return [self._pools.of(flat.plan, "gather").take(flat.layout.size, briefly=briefly) for flat in unit.flats]

    def _gather(self, unit: Unit, buffers: list[Tensor], *, exact: bool) -> Arrival:
        activity = self._gathers[unit.index].activity
        waits = [
            flat.gather_into(buffer, activity, exact=exact) for flat, buffer in zip(unit.flats, buffers, strict=True)
        ]
        return Arrival(unit, buffers, waits)

    def _finish(self, arrival: Arrival) -> None:
        self._arrivals = [other for other in self._arrivals if other is not arrival]
        for wait in arrival.waits:
            wait()

    def _drop(self, arrival: Arrival) -> None:
        self._finish(arrival)
        for flat, buffer in zip(arrival.unit.flats, arrival.buffers, strict=True):
            self._pools.of(flat.plan, "gather").give(buffer)

    def _claim(self, unit: Unit) -> None:
        arrival = self.arrival_of(unit)
        assert arrival is not None
        self._bind(arrival)

    def _bind(self, arrival: Arrival) -> None:
        self._finish(arrival)
        with torch_internals.unguarded():
            for flat, buffer in zip(arrival.unit.flats, arrival.buffers, strict=True):
                flat.bind(whole := _with_own_storage(buffer))
                self.by_storage[torch_internals.storage_id(whole)] = arrival.unit, flat
        self._resident[arrival.unit] = arrival.buffers

    def _keep_writes(self, unit: Unit) -> None:
        # A forward pass may write its weights, and through `.data` that leaves no trace.
        if unit in self._maybe_written:
            if not self._holds[unit]:
                self._maybe_written.remove(unit)
            with torch_internals.unguarded():
                for flat in unit.flats:
                    flat.keep_writes(clean := self._clean.pop(flat, None))
                    if clean is not None:
                        self._pools.of(flat.plan, "clean").give(clean)

    def _set_guard(self, unit: Unit, *, on: bool) -> None:
        for flat in unit.flats:
            (self._guard.put_on if on else self._guard.take_off)(flat.parameters)


def _with_own_storage(buffer: Tensor) -> Tensor:
    """The same memory under a storage object that no pool or collective refers to, so its users can be counted."""
    start = buffer.storage_offset() * buffer.element_size()
    with torch.inference_mode(False):
        return buffer.new_empty(0).set_(buffer.untyped_storage()[start : start + buffer.nbytes])
