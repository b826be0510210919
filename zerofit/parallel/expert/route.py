"""The all-to-alls that take one call's tokens to their experts' ranks, and back."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.ordering import exchange
from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World

_ACTIVITY = "moving tokens in its expert-parallel group"


class Counts(NamedTuple):
    sent: list[int]
    received: list[int]
    """Both are rows, for each rank."""
    pairs: int
    """In the rows that are received."""


class ExpertGroup:
    def __init__(self, transport: Transport, world: World) -> None:
        self._transport, self._world = transport, world
        self.size, self.index = transport.link.size, transport.link.rank

    def all_gather(self, message: Any) -> list[Any]:
        """The distinct messages. They travel between the hosts, so no device is waited for."""
        return list(exchange.all_gather(self._transport.link, message, _ACTIVITY).values())

    def count(self, pairs: Tensor, _k: int, _experts: int) -> Counts:
        """From how many experts each token chose on each rank. Here the host waits for the device, once in a layer."""
        mine, twos = torch.stack([pairs.count_nonzero(1), pairs.sum(1)], dim=1), [2] * self.size
        theirs = self._transport.exchange(mine.view(-1), twos, twos, _ACTIVITY).view(-1, 2)
        sent, _, received, in_received = self._world.to_host(torch.cat([mine, theirs], dim=1).T, _ACTIVITY)
        return Counts(sent, received, sum(in_received))

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        width = math.prod(rows.shape[1:])
        sent_sizes, sizes = ([count * width for count in counts] for counts in (sent, received))
        moved = self._transport.exchange(rows.contiguous().view(-1), sent_sizes, sizes, _ACTIVITY)
        return moved.view(sum(received), *rows.shape[1:])


def add_up_rows(rows: Tensor, places: Tensor, count: int) -> Tensor:
    """With the operator that gives the same bits in every run on that device."""
    sums = rows.new_zeros(count, *rows.shape[1:])
    return sums.index_put_((places,), rows, accumulate=True) if rows.is_cuda else sums.index_add_(0, places, rows)


def tally(numbers: Tensor, count: int) -> Tensor:
    """For each column, how often it has each number below `count`. Unlike `bincount`, it never waits for a GPU."""
    others_last = numbers.where((numbers >= 0) & (numbers < count), count)
    return numbers.new_zeros(count + 1, numbers.shape[1]).scatter_add_(0, others_last, torch.ones_like(numbers))[:count]


class Route:
    """Making one is a collective. A token goes to a rank once, however many of its experts are there."""

    def __init__(self, group: ExpertGroup, chosen: Tensor, experts: int) -> None:
        self._group, self._tokens = group, len(chosen)
        pairs = tally(chosen.T // (experts // group.size), group.size)
        self.counts = group.count(pairs, chosen.shape[1], experts)
        self._token_of_row = pairs.nonzero_static(size=sum(self.counts.sent))[:, 1].clone()

    def dispatch(self, of_tokens: Tensor) -> Tensor:
        rows = of_tokens.index_select(0, self._token_of_row)
        return self._group.all_to_all(rows, self.counts.sent, self.counts.received)

    def combine(self, of_rows: Tensor) -> Tensor:
        """The transpose of `dispatch`: each token gets the sum of its rows."""
        rows = self._group.all_to_all(of_rows, self.counts.received, self.counts.sent)
        return add_up_rows(rows, self._token_of_row, self._tokens)
