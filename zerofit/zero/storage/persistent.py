"""Small parameters that every rank keeps in full at stage 3, so that one rank alone can use them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.device import allocate
from zerofit.zero.plan.layout import ALIGNMENT, Fragment, round_up
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.views import Views, give_own_memory


class _Member(NamedTuple):
    flat: Flat
    position: int
    view: Tensor
    fragment: Fragment | None
    """Its part in this rank's shard."""


class _Replica:
    """The full values of the persistent parameters of some flats that are alike, side by side."""

    def __init__(self, flats: list[Flat]) -> None:
        self._transport, device = flats[0].transport, flats[0].weights.store.compute_device
        self.values = allocate(sum(flat.plan.small_size for flat in flats), flats[0].plan.dtype, device)
        self.members: dict[Tensor, _Member] = {}
        start = 0
        for flat in flats:
            for position in sorted(flat.persistent):
                size, parameter = flat.layout.sizes[position], flat.parameters[position]
                parameter.data = view = self.values[start : start + size].view(flat.shapes[position])
                self.members[parameter] = _Member(flat, position, view, flat.layout.fragment(position, flat.shard))
                start += round_up(size, ALIGNMENT)
        self.refresh()

    def refresh(self) -> None:
        self.values.zero_()
        for flat, _, view, fragment in self.members.values():
            if fragment:
                view.view(-1)[fragment.in_parameter] = flat.weights.store.load_span(fragment.in_span)
        # Each value comes from one rank. Added to zeros as an integer, it keeps every bit.
        self._transport.all_reduce(self.values.view(torch.int32), "sharing the persistent parameters")

    def keep_writes(self) -> None:
        assigned = [each for parameter, each in self.members.items() if parameter.data_ptr() != each.view.data_ptr()]
        if assigned:
            give_own_memory(Views().in_storage_of(self.values), [member.view for member in assigned])
        for flat, position, view, _ in assigned:
            flat.rebind(position, view)
        for flat, _, view, fragment in self.members.values():
            if fragment:
                with flat.weights.store.editing_span(fragment.in_span) as shard:
                    shard.copy_(view.view(-1)[fragment.in_parameter])


class PersistentWeights:
    """A persistent parameter keeps its place in its flat, so its gradient, its update and its checkpoint are like any
    other's. But it views a replica, as all do at stage 2, and is never gathered, released or guarded.

    `WeightSync` keeps the replica and the shards in agreement.
    """

    def __init__(self, flats: Iterable[Flat]) -> None:
        """Call it on every rank."""
        alike = defaultdict(list)
        for flat in (flat for flat in flats if flat.persistent):
            alike[flat.plan.dtype, flat.plan.trainable, flat.plan.shard_axes].append(flat)
        with torch_internals.unguarded():
            self._replicas = [_Replica(members) for members in alike.values()]

    @property
    def nbytes(self) -> int:
        return sum(replica.values.nbytes for replica in self._replicas)

    def refresh(self, written: list[Tensor]) -> None:
        """Call it on every rank, when each has written its shards of these parameters."""
        for replica in self._replicas:
            if not replica.members.keys().isdisjoint(written):
                replica.refresh()

    def keep_writes(self) -> None:
        """Into this rank's shards. A unit that is resharded writes back what it had gathered, so this comes after."""
        with torch_internals.unguarded():
            for replica in self._replicas:
                replica.keep_writes()

    def close(self) -> None:
        self._replicas.clear()
