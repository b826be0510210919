"""Adds up one flat's gradients, over micro-batches and over ranks.

At any time, what the ranks have not yet sent and what they hold in `total` adds up to the gradient. A reduction only
moves values from the first to the second, so it can be repeated when a late gradient arrives.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Container, Sequence

import torch
from torch import Tensor

from zerofit.comm.transports.base import Deliver, Transport, Wait
from zerofit.device import Tier, Transfer
from zerofit.ops import fallback
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.quantised import Quantised
from zerofit.zero.storage.stores import Store, Tiers


def _add_up(total: Tensor, addends: Sequence[Tensor], *, overwrite: bool) -> None:
    first, *rest = addends
    if not overwrite:
        total.add_(first)
    elif rest and first.dtype == total.dtype:
        torch.add(first, rest.pop(0), out=total)
    else:
        total.copy_(first)
    for addend in rest:
        total.add_(addend)


def _write(view: Tensor, gradient: Tensor) -> None:
    view.zero_().add_(gradient) if gradient.is_sparse else view.copy_(gradient)


class Accumulator(ABC):
    """No buffer is ever cleared: `has_total` and `_unsent` say which parts mean something."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport | Quantised) -> None:
        self.flat, self._transport = flat, transport
        self._staging, self._inboxes = pools.find(flat.plan, "staging"), pools.find(flat.plan, "inbox")
        self._padding = list(flat.layout.padding())
        self._unsent: dict[int, Tensor] = {}
        self.has_total = False
        self.is_averaged = False
        """Whether `total` is the same in all groups that replicate this shard."""
        self.known_squares: Tensor | None = None
        """The sum of the squares of `total`, if it was taken while that was at hand."""
        self.used: set[int] = set()
        """The parameters that had a gradient on this rank since the last step."""

    @functools.cached_property
    def total(self) -> Store:
        """This rank's shard of the sum over all ranks."""
        return self._allocate()

    @abstractmethod
    def _allocate(self) -> Store: ...

    @property
    def is_allocated(self) -> bool:
        return "total" in vars(self)

    def free(self) -> None:
        """Until a gradient comes again."""
        self.clear()
        vars(self).pop("total", None)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @abstractmethod
    def add(self, position: int, gradient: Tensor) -> None:
        """The accumulator may keep `gradient`."""

    @abstractmethod
    def send(self, wanted: bool, activity: str) -> Wait:
        """Start the reduction. If it is not `wanted`, this rank only serves the others."""

    def replace(self, position: int, span: slice | None, values: Tensor | float) -> None:
        """Set a parameter's fragment of `total`, if this rank has one, when nothing is unsent."""
        with self.total.editing() as total:
            if not self.has_total:
                total.zero_()
            if span:
                total[span] = values
        self.has_total, self.known_squares = True, None
        self.used.add(position)

    def average(self, replicas: Transport, wire: torch.dtype) -> None:
        """The gradient is the mean of the groups' totals, so this changes nothing but where it can be read."""
        with self.total.editing() as total:
            sent = (total if self.has_total else total.zero_()).to(wire)
            replicas.all_reduce(sent, f"averaging the gradients of {self.flat.names[0]} between groups")
            total.copy_(sent).div_(replicas.link.size)
        self.has_total, self.is_averaged, self.known_squares = True, True, None

    def agree(self, group: Transport) -> None:
        """Its ranks computed the same, but a GPU's atomics round differently on each, and the weights would drift."""
        with self.total.editing() as total:
            group.broadcast(total, 0, f"sharing the gradients of {self.flat.names[0]} in its tensor-parallel group")
        self.known_squares = None

    def start_from_zero(self, positions: Collection[int]) -> None:
        """Before a checkpoint's sums for these parameters are written into `total`."""
        self.clear()
        self.replace(min(positions), None, 0)
        self.used.update(positions)

    def drop(self, positions: list[int]) -> None:
        if len(positions) == len(self.flat.parameters):
            return self.clear()
        for position in positions:
            if self.has_total and (fragment := self.flat.layout.fragment(position, self.flat.shard)):
                self.replace(position, fragment.in_span, 0)
            self.used.discard(position)
            self._unsent.pop(position, None)

    def clear(self) -> None:
        self.used.clear()
        self._unsent.clear()
        self.has_total, self.known_squares = False, None

    def _zero_all_but(self, positions: Container[int], whole: Tensor) -> None:
        layout = self.flat.layout
        missing = (layout.span(position) for position in range(len(layout.sizes)) if position not in positions)
        for span in (*missing, *self._padding):
            whole[span].zero_()

    def _deliverer(self, *, overwrite: bool) -> Deliver:
        return functools.partial(_add_up, self.total.load(), overwrite=overwrite)

    def _reduce(self, outgoing: Tensor, activity: str, *, overwrite: bool) -> Wait:
        layout = self.flat.layout
        inbox = self._inboxes.take(layout.size - layout.shard_size) if self._inboxes else None
        wait = self._transport.reduce_scatter(outgoing, inbox, self._deliverer(overwrite=overwrite), activity)
        self.has_total, self.is_averaged = True, False

        def finish() -> None:
            wait()
            if self._inboxes and inbox is not None:
                self._inboxes.give(inbox)
            if self._staging:
                self._staging.give(outgoing)

        return finish


class ShardedAccumulator(Accumulator):
    """Keeps only its shard. Gradients wait as autograd made them until backward moves on to another unit."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport | Quantised, tiers: Tiers, tier: Tier) -> None:
        super().__init__(flat, pools, transport)
        self._pool, self._sums = pools.of(flat.plan, "staging"), pools.find(flat.plan, "sum")
        self._tiers, self._tier = tiers, tier
        self.total = self._allocate()

    def _allocate(self) -> Store:
        return self._tiers.new(self.flat.layout.shard_size, self.flat.master.dtype, self._tier)

    def _deliverer(self, *, overwrite: bool) -> Deliver:
        if not (sums := self._sums):
            return super()._deliverer(overwrite=overwrite)
        # An offloaded total is added up on the device, so the sum is the same in every tier.
        total = sums.take(self.total.size)
        fetch = Transfer() if overwrite else self.total.read(0, total)

        def deliver(addends: Sequence[Tensor]) -> None:
            fetch.wait()
            _add_up(total, addends, overwrite=overwrite)
            self.known_squares = fallback.sum_squares([total], total.device)
            sums.give_after(total, self.total.write(0, total))

        return deliver

    def add(self, position: int, gradient: Tensor) -> None:
        earlier = self._unsent.get(position)
        self._unsent[position] = gradient if earlier is None else earlier.to_dense() + gradient
        self.used.add(position)

    def send(self, wanted: bool, activity: str) -> Wait:
        outgoing, gradients = self._pool.take(self.flat.layout.size), self._unsent if wanted else {}
        self._zero_all_but(gradients, outgoing)
        while gradients:
            position, gradient = gradients.popitem()  # the newest is the likeliest to be in the cache
            _write(self.flat.view(outgoing, position), gradient)
        return self._reduce(outgoing, activity, overwrite=not self.has_total)


class WholeAccumulator(Accumulator):
    """Keeps all of the gradient, so it needs to communicate only once in a step. `total` is a part of `whole`."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport | Quantised, tiers: Tiers) -> None:
        super().__init__(flat, pools, transport)
        self._tiers = tiers
        self.total = self._allocate()

    def _allocate(self) -> Store:
        flat = self.flat
        self.whole = self._transport.allocate(flat.layout.size, flat.master.dtype, self._tiers.device.compute)
        self._views = [flat.view(self.whole, position) for position in range(len(flat.parameters))]
        return self._tiers.on_device(self.whole[flat.shard])

    def free(self) -> None:
        super().free()
        self.whole, self._views = torch.empty(0), []

    def _reopen(self) -> None:
        """What was sent is now in its owner's total, and must not be sent again."""
        if not self.is_allocated:
            self.total = self._allocate()
        if self.has_total:
            self.whole[: self.flat.shard.start].zero_()
            self.whole[self.flat.shard.stop :].zero_()
            self._unsent, self.has_total = dict(enumerate(self._views)), False

    def add(self, position: int, gradient: Tensor) -> None:
        self._reopen()
        view = self._views[position]
        view.add_(gradient) if position in self._unsent else _write(view, gradient)
        self._unsent[position] = view
        self.used.add(position)

    def send(self, wanted: bool, activity: str) -> Wait:
        self._reopen()
        self._zero_all_but(self._unsent, self.whole)
        self._unsent.clear()
        outgoing = self._staging.take(self.flat.layout.size).copy_(self.whole) if self._staging else self.whole
        return self._reduce(outgoing, activity, overwrite=True)
