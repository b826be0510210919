"""Reads weights from the disk one gather early."""

import functools

from torch import Tensor

from zerofit.device import Transfer
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.ring import Ring
from zerofit.zero.storage.stores import DiskStore
from zerofit.zero.unit import Unit


class ReadAhead:
    """A collective cannot be queued behind a read from the disk, and neither can a copy to a GPU. So when one gather
    starts, the shards for the next are read into host memory.

    Which is next is a guess from the last time. It concerns this rank alone, and a wrong one costs a read.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._last_two: tuple[Unit, ...] = ()
        self._following: dict[tuple[Unit, ...], Unit] = {}
        """Two gathers tell forward from backward."""

    def after_gather_of(self, unit: Unit) -> None:
        self._following[self._last_two] = unit
        self._last_two = (*self._last_two[-1:], unit)
        # The root has no room there: it is gathered once in a step, and often far larger than a block.
        if (guess := self._following.get(self._last_two)) and guess.index != ROOT:
            self._ring.lend(functools.partial(_read, guess))

    def stop(self) -> None:
        """No gather follows the last, since the weights are about to change."""
        self._following.pop(self._last_two, None)
        self._last_two = ()


def _read(unit: Unit, buffer: Tensor) -> Transfer:
    reads = []
    for flat in unit.gathered_flats:
        store = flat.weights.store
        assert isinstance(store, DiskStore)
        reads.append(store.read_ahead(buffer[: store.nbytes].view(store.dtype)))
        buffer = buffer[store.nbytes :]
    return Transfer.of_all(reads)
