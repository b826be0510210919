"""Which units are unsharded on this rank, where weights are resharded."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from zerofit import torch_internals
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.zero.params.read_ahead import ReadAhead
from zerofit.zero.storage.flat import Flat
from zerofit.zero.unit import State, Unit


class Unsharder:
    """Unshards the unit that the triggers ask for, and reshards the others. It owns the order of the gathers under way.

    Resharding is lazy: a block stays unsharded after its use, until another needs its buffer. So the last block stays
    from its forward to its backward. Some units have buffers of their own, and *stay* until the step: the root, and
    the blocks that `unsharded_units` names. No unit is resharded while it is retained.

    What always holds: beside the gather that this rank is waiting for, at most `prefetch_depth` are under way, or one
    where that is 0. None is left at the end of a call.
    """

    def __init__(
        self,
        units: list[Unit],
        sequencer: Sequencer,
        prefetch_depth: int,
        staying: set[Unit],
        read_ahead: ReadAhead | None,
    ) -> None:
        self._units, self._sequencer, self._prefetch_depth = units, sequencer, prefetch_depth
        self._staying, self._read_ahead = staying, read_ahead
        self._operations = [_GatherOperation(self, unit, prefetch_depth) for unit in units]
        self._numbers = [sequencer.register(operation) for operation in self._operations]
        self._gathering: list[Unit] = []
        """A unit for each gather under way, oldest first."""
        self._awaited: Unit | None = None
        self._unsharded: dict[Unit, list[int | None]] = {}
        """Each with the storages of its flats."""
        self._taking_turns: dict[Unit, None] = {}
        """Those among them that do not stay."""
        self.by_storage: dict[int | None, Flat] = {}
        """The flats of the unsharded units."""
        for unit in units:
            unit.put_guard_on()

    def ensure_unsharded(self, unit: Unit, *, prefetch: bool = False) -> None:
        """During a pass: reshard the other blocks, start the gathers that are due, and wait for this unit's.

        With `prefetch`, the next units' gathers start even if this one needs none.
        """
        needed = unit.state is not State.UNSHARDED
        if not unit.gathered_flats or not (needed or prefetch):
            return
        if unit not in self._staying:  # first, so that the gathers can borrow these buffers
            self._reshard([other for other in self._taking_turns if other is not unit])
        self._awaited = unit if needed else None
        try:
            # This comes back to `start_gather`, on all ranks: for this unit unless it was prefetched, and for the next.
            self._sequencer.request(self._numbers[unit.index], needed=needed)
        finally:
            self._awaited = None
        if needed:
            self._gathering.remove(unit)
            unit.wait_for_unshard()
            self._note_unsharded(unit)

    def hold(self, unit: Unit, *, prefetch: bool = False) -> None:
        """Until the unit's `let_go`."""
        self.ensure_unsharded(unit, prefetch=prefetch and not unit.is_held)
        unit.hold()

    def unshard_now(self, units: Iterable[Unit]) -> None:
        """After a rendezvous, where all ranks name the same units. Those that are unsharded are refreshed."""
        for unit in units:
            was_unsharded = unit.state is State.UNSHARDED
            unit.unshard_now()
            if not was_unsharded:
                self._note_unsharded(unit)

    def reshard_all(self) -> list[int]:
        """Bring the shards up to date, and reshard what can be. Gives the indices of the retained units."""
        if self._read_ahead:
            self._read_ahead.stop()
        self._reshard(list(self._unsharded))
        for unit in self._unsharded:
            unit.keep_writes()  # a view can be written at any time
        return self.unsharded()

    def _reshard(self, units: list[Unit]) -> None:
        for unit in units:
            if unit.prepare_to_reshard():
                unit.reshard()
                self._taking_turns.pop(unit, None)
                for storage in self._unsharded.pop(unit):
                    del self.by_storage[storage]

    def _note_unsharded(self, unit: Unit) -> None:
        flats = {torch_internals.storage_id(flat.full): flat for flat in unit.flats if flat.full is not None}
        self._unsharded[unit] = list(flats)
        self.by_storage.update(flats)
        if unit not in self._staying:
            self._taking_turns[unit] = None

    def unsharded(self) -> list[int]:
        """Their indices. They decide which gathers a call will need, so they are part of its key."""
        return sorted(unit.index for unit in self._unsharded)

    @contextmanager
    def guards_off(self) -> Iterator[None]:
        """For the optimizer, which points the parameters at their shards for a moment."""
        for unit in self._units:
            unit.take_guard_off()
        try:
            yield
        finally:
            for unit in self._units:
                if not unit.is_held:
                    unit.put_guard_on()

    def close(self) -> None:
        self._operations.clear()
        self._read_ahead = None

    # What the sequencer calls

    def start_gather(self, unit: Unit) -> None:
        """Prefetches, and gathers for other ranks, must not pile up. So the oldest make room for this one."""
        if self._gathering:
            self._make_room_for(unit)
        unit.unshard()
        self._gathering.append(unit)
        if self._read_ahead:
            self._read_ahead.after_gather_of(unit)

    def _make_room_for(self, unit: Unit) -> None:
        optional = [*self._gathering, unit]
        if self._awaited in optional:
            optional.remove(self._awaited)
        surplus = len(optional) - self._prefetch_depth
        is_optional = unit is not self._awaited or unit in self._gathering
        older = optional[:-1] if is_optional else optional  # the new one starts in any case
        for other in older[: max(surplus, 0)]:
            self._discard(other)

    def is_gathering(self, unit: Unit) -> bool:
        return unit in self._gathering

    def discard_gathers(self) -> None:
        while self._gathering:
            self._discard(self._gathering[0])

    def _discard(self, unit: Unit) -> None:
        self._gathering.remove(unit)
        unit.discard_gather()


class _GatherOperation:
    """One unit's gather, as the sequencer sees it."""

    def __init__(self, unsharder: Unsharder, unit: Unit, prefetch_depth: int) -> None:
        self._unsharder, self._unit = unsharder, unit
        self.activity = unit.gather_activity
        self.prefetch_depth: int | None = prefetch_depth
        self.finish = unsharder.discard_gathers

    def issue(self, wanted: bool) -> None:
        self._unsharder.start_gather(self._unit)

    def is_due(self) -> bool:
        return not self._unsharder.is_gathering(self._unit)
