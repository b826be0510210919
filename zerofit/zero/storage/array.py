"""The one way to read and write anything that is sharded."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from zerofit.comm.transports.base import Transport
from zerofit.ops import fallback
from zerofit.zero.plan.layout import Fragment, Layout
from zerofit.zero.storage.stores import Store

Owners = Mapping[int, int]
"""For some positions in a layout, a rank of the group."""


class ShardedArray:
    """One value for each element of a layout, spread over a group of ranks. Weights, master weights, gradients,
    optimizer state, per-parameter state and the parameters of `zero.Init` are all read and written through one.

    Its store covers the span `local` of the layout: this rank's shard, or everything where each rank keeps a replica.
    It knows parameters only by their positions, and gives and takes their values as one-dimensional tensors.
    Methods that take an `activity` are collectives of the group.
    """

    def __init__(self, layout: Layout, transport: Transport, store: Store, rounded: Store | None = None) -> None:
        """Master weights have their 16-bit copy as `rounded`. A user may write to that, and a save renews it."""
        self.layout, self.store, self.rounded, self.dtype = layout, store, rounded, store.dtype
        self._transport, self._rank = transport, transport.link.rank
        self.shard = layout.shard(self._rank)
        self.is_replicated = store.size == layout.size
        self.local = slice(0, layout.size) if self.is_replicated else self.shard

    # This rank's part

    def load(self) -> Tensor:
        """The span `local`, on the device. It is a copy unless the store lies there."""
        values = self.store.load()
        if self.rounded:
            fallback.adopt_written_weights(values, self.rounded.load())
        return values

    @contextmanager
    def editing(self) -> Iterator[Tensor]:
        values = self.load()
        yield values
        self.store.write(0, values).wait()
        if self.rounded:
            self.rounded.write(0, values.to(self.rounded.dtype)).wait()

    def shard_of(self, values: Tensor) -> Tensor:
        """This rank's shard of what `load` or `editing` gave."""
        return values[self.shard] if self.is_replicated else values

    def fragments(self) -> list[Fragment]:
        """Those in this rank's shard, with their spans in the store. Over the group they cover each element once."""
        return [self._in_store(fragment) for fragment in self.layout.fragments(self.shard)]

    def assign(self, position: int, full: Tensor) -> None:
        """Take this rank's part of one parameter's values, which every rank has."""
        if fragment := self.layout.fragment(position, self.local):
            with self.editing() as values:
                values[fragment.in_span] = full.reshape(-1)[fragment.in_parameter]

    def _in_store(self, fragment: Fragment) -> Fragment:
        offset, span = self.shard.start - self.local.start, fragment.in_span
        return fragment._replace(in_span=slice(span.start + offset, span.stop + offset))

    # To all ranks

    def all_gather(self, activity: str) -> Tensor:
        """The full layout. It is the store itself where that is a replica on the device."""
        values = self.load()
        if self.is_replicated:
            return values
        full = values.new_empty(self.layout.size)
        self._transport.all_gather(full, values, activity)()
        return full

    def all_gather_one(self, position: int, activity: str) -> Tensor:
        """A copy of one parameter's values. Nothing else travels."""
        if len(self.layout.sizes) == 1 and not self.is_replicated:
            return self.all_gather(activity)[self.layout.span(position)]
        full = torch.empty(self.layout.sizes[position], dtype=self.dtype, device=self.store.compute_device)
        return self.all_gather_into(full, position, activity)

    def all_gather_into(self, full: Tensor, position: int, activity: str) -> Tensor:
        """The same, into a tensor on the device, of any type."""
        # From the host, only this parameter's fragment is copied to the device.
        on_host = None if self.rounded else self.store.memory_in("host")
        values = self.load() if on_host is None else on_host
        if self.is_replicated:
            return full.copy_(values[self.layout.span(position)])
        for rank in self.layout.holders(position):
            fragment = self.layout.fragment(position, self.layout.shard(rank))
            assert fragment
            if rank == self._rank:
                full[fragment.in_parameter] = values[fragment.in_span]
            self._transport.broadcast(full[fragment.in_parameter], rank, activity)
        return full

    def complete_replicas(self, activity: str) -> None:
        """After each rank has written only its shard of a replicated store."""
        if self.is_replicated and self.layout.ranks > 1:
            with self.store.editing() as values:
                self._transport.all_gather(values, values[self.shard], activity)()

    # To and from one rank for each parameter

    def gather(self, owners: Owners, activity: str) -> dict[int, Tensor]:
        """By position, the full values of the parameters that this rank owns."""
        values = self.load()
        mine = [position for position, owner in owners.items() if owner == self._rank]
        fulls = {position: values.new_empty(self.layout.sizes[position]) for position in mine}
        self._move(values, self._parts_of_shard(values, owners), self._parts_of_fulls(fulls), activity)
        return fulls

    def scatter(self, owners: Owners, fulls: Mapping[int, Tensor], activity: str) -> None:
        """The reverse: each owner gives the full values of its parameters, and every rank keeps its fragments."""
        with self.editing() as values:
            on_device = {position: fulls[position].to(values.device).reshape(-1) for position in fulls}
            self._move(values, self._parts_of_fulls(on_device), self._parts_of_shard(values, owners), activity)

    def _parts_of_shard(self, values: Tensor, owners: Owners) -> list[list[Tensor]]:
        """For each rank, what it owns of this rank's shard, in the order of the positions."""
        parts: list[list[Tensor]] = [[] for _ in range(self.layout.ranks)]
        for fragment in self.fragments():
            if fragment.position in owners:
                parts[owners[fragment.position]].append(values[fragment.in_span])
        return parts

    def _parts_of_fulls(self, fulls: Mapping[int, Tensor]) -> list[list[Tensor]]:
        """For each rank, what lies in its shard of this rank's full tensors, in the order of the positions."""
        parts: list[list[Tensor]] = [[] for _ in range(self.layout.ranks)]
        for position in sorted(fulls):
            for rank in self.layout.holders(position):
                fragment = self.layout.fragment(position, self.layout.shard(rank))
                assert fragment
                parts[rank].append(fulls[position][fragment.in_parameter])
        return parts

    def _move(self, like: Tensor, sources: list[list[Tensor]], targets: list[list[Tensor]], activity: str) -> None:
        outgoing = [parts[0] if len(parts) == 1 else torch.cat([like[:0], *parts]) for parts in sources]
        sizes = [[part.numel() for part in parts] for parts in targets]
        incoming = self._transport.all_to_all(outgoing, [sum(lengths) for lengths in sizes], activity)
        for parts, received, lengths in zip(targets, incoming, sizes, strict=True):
            if parts:
                for part, values in zip(parts, received.split(lengths), strict=True):
                    part.copy_(values)
