"""Adds up one flat's gradients, over micro-batches and over ranks.

At any time, what the ranks hold in `local` and `total` adds up to the gradient. A reduction only moves values from
the first to the second, so it can be repeated when a late gradient arrives.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from zerofit.comm.transport import Transport
from zerofit.device import allocate
from zerofit.zero.flat import Flat
from zerofit.zero.pool import Pools

Finish = Callable[[], None]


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


class Accumulator(ABC):
    """No buffer is ever cleared: `_filled` and `has_total` say which parts mean something."""

    total: Tensor
    """This rank's shard of the sum over all ranks."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport) -> None:
        self.flat, self._transport = flat, transport
        self._staging, self._inboxes = pools.find(flat.plan, "staging"), pools.find(flat.plan, "inbox")
        self._padding = list(flat.layout.padding())
        self._filled: set[int] = set()
        self.has_total = False
        self.used: set[int] = set()
        """The parameters that had a gradient on this rank since the last step."""

    @property
    def has_unsent(self) -> bool:
        return bool(self._filled)

    @abstractmethod
    def _local(self) -> Tensor:
        """The whole buffer for this rank's own gradients."""

    @abstractmethod
    def send(self, wanted: bool, activity: str) -> Finish:
        """Start the reduction. If it is not `wanted`, this rank only serves the others."""

    def add(self, position: int, gradient: Tensor) -> None:
        view = self.flat.view(self._local(), position)
        if position in self._filled:
            view.add_(gradient)
        elif gradient.is_sparse:
            view.zero_().add_(gradient)
        else:
            view.copy_(gradient)
        self._filled.add(position)
        self.used.add(position)

    def drop(self, position: int) -> None:
        self.used.discard(position)
        self._filled.discard(position)
        if self.has_total and (fragment := self.flat.layout.fragment(position, self.flat.shard)):
            self.total[fragment.in_span].zero_()

    def clear(self) -> None:
        self.used.clear()
        self._filled.clear()
        self.has_total = False

    def _zero_the_unfilled(self, local: Tensor) -> None:
        layout = self.flat.layout
        missing = (layout.span(position) for position in range(len(layout.sizes)) if position not in self._filled)
        for span in (*missing, *self._padding):
            local[span].zero_()

    def _reduce(self, outgoing: Tensor, activity: str, *, overwrite: bool) -> Finish:
        layout = self.flat.layout
        inbox = self._inboxes.take(layout.size - layout.shard_size) if self._inboxes else None
        deliver = functools.partial(_add_up, self.total, overwrite=overwrite)
        wait = self._transport.reduce_scatter(outgoing, inbox, deliver, activity)
        self.has_total = True

        def finish() -> None:
            wait()
            if self._inboxes and inbox is not None:
                self._inboxes.give(inbox)
            if self._staging:
                self._staging.give(outgoing)

        return finish


class ShardedAccumulator(Accumulator):
    """Keeps only its shard. A unit's gradients wait in a borrowed buffer until backward moves on."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport) -> None:
        super().__init__(flat, pools, transport)
        self._pool = pools.of(flat.plan, "staging")
        self.total = allocate(flat.layout.shard_size, flat.master.dtype, flat.master.device)
        self._borrowed: Tensor | None = None

    def _local(self) -> Tensor:
        if self._borrowed is None:
            self._borrowed = self._pool.take(self.flat.layout.size)
        return self._borrowed

    def send(self, wanted: bool, activity: str) -> Finish:
        if wanted:
            outgoing, self._borrowed = self._local(), None
            self._zero_the_unfilled(outgoing)
            self._filled.clear()
        else:
            outgoing = self._pool.take(self.flat.layout.size).zero_()
        return self._reduce(outgoing, activity, overwrite=not self.has_total)

    def clear(self) -> None:
        super().clear()
        if self._borrowed is not None:
            self._pool.give(self._borrowed)
        self._borrowed = None


class WholeAccumulator(Accumulator):
    """Keeps all of the gradient, so it needs to communicate only once in a step. `total` is a part of `whole`."""

    def __init__(self, flat: Flat, pools: Pools, transport: Transport) -> None:
        super().__init__(flat, pools, transport)
        self.whole = transport.allocate(flat.layout.size, flat.master.dtype, flat.master.device)
        self.total = self.whole[flat.shard]

    def _local(self) -> Tensor:
        if self.has_total:  # what was sent is now in its owner's total, and must not be sent again
            self.whole[: self.flat.shard.start].zero_()
            self.whole[self.flat.shard.stop :].zero_()
            self._filled = set(range(len(self.flat.parameters)))
            self.has_total = False
        return self.whole

    def send(self, wanted: bool, activity: str) -> Finish:
        outgoing = self._local()
        self._zero_the_unfilled(outgoing)
        self._filled.clear()
        if self._staging:
            outgoing = self._staging.take(self.flat.layout.size).copy_(outgoing)
        return self._reduce(outgoing, activity, overwrite=True)
