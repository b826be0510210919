"""Adds up one flat's gradients, over micro-batches and over ranks."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import Protocol

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.transports.base import Deliver, Transport, Wait
from zerofit.device import Transfer
from zerofit.ops import fallback
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.storage.window import Window


class Reductions(Protocol):
    """The flat's transport, or something that quantises on top of it."""

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str, /) -> Wait: ...


class Accumulator(ABC):
    """Owns one trainable flat's gradient between two steps. Its unit adds to it and sends it; the updater reads it.

    What always holds: what the ranks have not yet sent, and what they hold in `total`, add up to the gradient. A
    reduction only moves values from the first to the second, so it can be repeated when a late gradient arrives.

    No buffer is ever cleared: `has_total` and `_unsent` say which parts mean something.
    """

    def __init__(self, flat: Flat, policy: Policy, pools: Pools, tiers: Tiers, reductions: Reductions) -> None:
        self.flat, self._policy, self._tiers, self._reductions = flat, policy, tiers, reductions
        self._pools = pools.of(flat.plan)
        self._padding = list(flat.layout.padding())
        self._unsent: dict[int, Tensor] = {}
        self._staging = Window()
        self.used: set[int] = set()
        """The positions of the parameters that had a gradient on this rank since the last step."""
        self.is_awaited = False
        """Whether some of what is unsent belongs to another rank's pass, and so must go with the next reduction."""
        self.has_total = False
        self.is_averaged = False
        """Whether `total` is the same in all groups that replicate this shard."""
        self.is_complete = False
        """Whether `for_update` has the sum beyond this rank's shard too, as after an all-reduce."""
        self.known_squares: Tensor | None = None
        """The sum of the squares of `total`, if it was taken while that was at hand."""
        self._total: ShardedArray | None = None if policy.frees_gradients else self._allocate()

    @abstractmethod
    def _allocate(self) -> ShardedArray: ...

    @abstractmethod
    def add(self, position: int, gradient: Tensor) -> None:
        """The accumulator may keep `gradient`."""

    @abstractmethod
    def send(self, wanted: bool, activity: str) -> Wait:
        """Start the reduce-scatter. It is `wanted` unless only other ranks have requested it."""

    @property
    def total(self) -> ShardedArray:
        """This rank's shard of the sum over its group, in fp32."""
        return self._ensure_allocated()

    def _ensure_allocated(self) -> ShardedArray:
        if self._total is None:
            # It outlives an evaluation, and is not an activation to whoever counts those.
            with torch.inference_mode(False), torch_internals.unseen_by_modes():
                self._total = self._allocate()
        return self._total

    @property
    def for_update(self) -> ShardedArray:
        """The total over the span that this rank updates."""
        return self.total

    @property
    def summed(self) -> ShardedArray:
        """All that this rank has of the sum. An edit that every rank makes alike goes here."""
        return self.for_update if self.is_complete else self.total

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def is_allocated(self) -> bool:
        return self._total is not None

    def _reduce_scatter(self, outgoing: Tensor, deliver: Deliver, activity: str) -> Wait:
        """`outgoing` goes back to the staging pool at the end, if the flat has one."""
        flat, staging, inboxes = self.flat, self._pools.get("staging"), self._pools.get("inbox")
        inbox = inboxes.take(flat.layout.size - flat.layout.shard_size) if inboxes else None
        wait = self._reductions.reduce_scatter(outgoing, inbox, deliver, activity)
        self.has_total, self.is_averaged, self.is_awaited = True, False, False

        def finish() -> None:
            wait()
            # Only now: until the wait, the collective owns both buffers.
            if inboxes and inbox is not None:
                inboxes.give(inbox)
            if staging:
                staging.give(outgoing)

        return finish

    def _zero_all_but(self, positions: Collection[int], full: Tensor) -> None:
        layout, spans = self.flat.layout, self._padding
        if len(positions) < len(layout.sizes):
            spans = spans + [layout.span(at) for at in range(len(layout.sizes)) if at not in positions]
        for span in spans:
            full[span].zero_()

    # Between groups

    def average(self, replicas: Transport) -> Wait:
        """The gradient is the mean of the groups' totals, so this changes nothing but where it can be read."""
        self._make_total_valid()
        store, wire = self.total.store, self._policy.wire_dtype_for(self.flat.plan.dtype)
        sent = total = store.load()
        if wire != total.dtype:  # in the total's own memory, since all of a model's may be under way at once
            sent = total.view(wire)[: len(total)].copy_(total.to(wire))
        wait = replicas.start_all_reduce(sent, f"averaging the gradients of {self.flat.names[0]} between groups")

        def finish() -> None:
            wait()
            if sent is not total:
                total.copy_(sent.clone())
            store.write(0, total.div_(replicas.link.size)).wait()
            self.is_averaged, self.known_squares = True, None

        return finish

    def _make_total_valid(self) -> None:
        if not self.has_total:
            self.open_for_edit()

    def agree(self, group: Transport) -> None:
        """Its ranks computed the same, but a GPU's atomics round differently on each, and the weights would drift."""
        with self.summed.editing() as total:
            group.broadcast(total, 0, f"sharing the gradients of {self.flat.names[0]} in its tensor-parallel group")
        self.known_squares = None

    # Edits from outside, once nothing is unsent

    def open_for_edit(self, positions: Collection[int] = ()) -> ShardedArray:
        """The total, from zero if there is none yet. These parameters then count as having a gradient."""
        if not self.has_total:
            with self.total.editing() as total:
                total.zero_()
        self.has_total, self.is_averaged, self.is_complete, self.known_squares = True, False, False, None
        self.used.update(positions)
        return self.total

    def drop(self, positions: Collection[int]) -> None:
        """As `zero_grad()` does for some parameters."""
        if len(positions) == len(self.flat.parameters):
            self.clear()
            return
        if self.has_total:
            with self.open_for_edit().editing() as total:
                for fragment in self.total.fragments():
                    if fragment.position in positions:
                        total[fragment.in_span] = 0
        for position in positions:
            self.used.discard(position)
            self._unsent.pop(position, None)

    def clear(self) -> None:
        self.used.clear()
        self._unsent.clear()
        self.has_total, self.is_complete, self.is_awaited, self.known_squares = False, False, False, None

    def free(self) -> None:
        """Give up the memory, until a gradient comes again."""
        self.clear()
        self._total = None

    def close(self) -> None:
        self.free()
        self._pools.clear()


class ShardedAccumulator(Accumulator):
    """For stages 2 and 3. It keeps only its shard; gradients wait as autograd made them until they are sent."""

    def _allocate(self) -> ShardedArray:
        return self.flat.new_shard(self.flat.master.dtype, self._policy.gradient_tier)

    def add(self, position: int, gradient: Tensor) -> None:
        earlier = self._unsent.get(position)
        self._unsent[position] = gradient if earlier is None else earlier.to_dense() + gradient
        self.used.add(position)

    def send(self, wanted: bool, activity: str) -> Wait:
        outgoing = self._pools["staging"].take(self.flat.layout.size)
        # A rank that only serves sends zeros and keeps its own, so what is summed together never depends on timing.
        gradients = self._unsent if wanted or self.is_awaited else {}
        self._zero_all_but(gradients, outgoing)
        if gradients:
            self._stage(gradients, outgoing)
        return self._reduce_scatter(outgoing, self._deliverer(overwrite=not self.has_total), activity)

    def _stage(self, gradients: dict[int, Tensor], outgoing: Tensor) -> None:
        self._staging.open(outgoing, self.flat.views)
        try:
            views = self._staging.views
            for position in [position for position, gradient in gradients.items() if gradient.is_sparse]:
                _write(views[position], gradients.pop(position))
            if gradients:
                torch_internals.copy_all([views[position] for position in gradients], list(gradients.values()))
        finally:
            self._staging.close()
        gradients.clear()

    def _deliverer(self, *, overwrite: bool) -> Deliver:
        store, sums = self.total.store, self._pools.get("sum")
        if not sums:
            return functools.partial(_add_up, store.load(), overwrite=overwrite)
        # An offloaded total is added up on the device, so the sum is the same in every tier. It is read from its tier
        # while the collective runs, and written back while backward goes on.
        total = sums.take(store.size)
        reading = Transfer() if overwrite else store.read(0, total)

        def deliver(addends: Sequence[Tensor]) -> None:
            reading.wait()
            _add_up(total, addends, overwrite=overwrite)
            self.known_squares = fallback.sum_squares([total], total.device)
            sums.give_after(total, store.write(0, total))

        return deliver


class FullAccumulator(Accumulator):
    """For stages 0 and 1. It keeps all of the gradient, so it is sent only once in a step. `total` is a part of it."""

    def _allocate(self) -> ShardedArray:
        flat = self.flat
        self._full = flat.transport.allocate(flat.layout.size, flat.master.dtype, self._tiers.device.compute)
        self._views = flat.views(self._full)
        return flat.array(self._tiers.on_device(self._full[flat.shard]))

    @property
    def for_update(self) -> ShardedArray:
        """At stage 0 that is everything, of which a reduction brings only this rank's shard."""
        self._ensure_allocated()
        return self.flat.array(self._tiers.on_device(self._full[self.flat.local]))

    def add(self, position: int, gradient: Tensor) -> None:
        self._reopen()
        view = self._views[position]
        if position in self._unsent:
            view.add_(gradient)
        else:
            _write(view, gradient)
        self._unsent[position] = view
        self.used.add(position)

    def send(self, wanted: bool, activity: str) -> Wait:
        # Wanted or not, all that is here goes: the reduction works in this very buffer. What comes later is sent later.
        self._reopen()
        self._zero_all_but(self._unsent, self._full)
        self._unsent.clear()
        staging = self._pools.get("staging")  # only where gradients travel in another type
        return self._reduce(staging.take(self.flat.layout.size).copy_(self._full) if staging else self._full, activity)

    def _reduce(self, outgoing: Tensor, activity: str) -> Wait:
        return self._reduce_scatter(outgoing, functools.partial(_add_up, self.total.load(), overwrite=True), activity)

    def _make_total_valid(self) -> None:
        if self._unsent:  # after an error. This rank's shard of them can be averaged like a total, and stays unsent.
            self._zero_all_but(self._unsent, self._full)
            self._unsent = dict(enumerate(self._views))
        else:
            super()._make_total_valid()

    def _reopen(self) -> None:
        """After a reduction, the other ranks' shards are in their totals and must not be sent again. This rank's
        total counts as unsent again."""
        self._ensure_allocated()
        if self.has_total:
            self._full[: self.flat.shard.start].zero_()
            self._full[self.flat.shard.stop :].zero_()
            self._unsent, self.has_total, self.is_complete = dict(enumerate(self._views)), False, False

    def free(self) -> None:
        super().free()
        self._full, self._views = torch.empty(0), []


class AllReducingAccumulator(FullAccumulator):
    """For stage 0, where every rank updates everything. After an edit of `total` alone, the step gathers it again."""

    def _reduce(self, outgoing: Tensor, activity: str) -> Wait:
        wait = self.flat.transport.start_all_reduce(outgoing, activity)
        self.has_total = self.is_complete = True

        def finish() -> None:
            wait()
            if outgoing is not self._full:
                self._full.copy_(outgoing)
                self._pools["staging"].give(outgoing)

        return finish


def _add_up(total: Tensor, addends: Sequence[Tensor], *, overwrite: bool) -> None:
    first, *rest = addends
    if not overwrite:
        total.add_(first)
    elif rest and first.dtype == total.dtype:  # one pass over the memory less
        torch.add(first, rest.pop(0), out=total)
    else:
        total.copy_(first)
    for addend in rest:
        total.add_(addend)


def _write(view: Tensor, gradient: Tensor) -> None:
    if gradient.is_sparse:
        view.zero_().add_(gradient)
    else:
        view.copy_(gradient)
