"""For optimizers that need whole tensors: each parameter has one owner rank, which alone holds its state.

At a step, the fragments of its gradient and its master weights travel to the owner, and the new weights back.
"""

import heapq
from collections.abc import Sequence

import torch
from torch import Tensor

from zerofit.comm.transports.base import Transport
from zerofit.zero.plan.layout import Fragment
from zerofit.zero.storage.flat import Flat


def balance(costs: Sequence[float], ranks: int) -> list[int]:
    """An owner for each cost: the dearest first, each to the rank with the least so far."""
    loads, owners = [(0.0, rank) for rank in range(ranks)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


class Owners:
    def __init__(self, flats: Sequence[Flat], transport: Transport, costs: dict[Tensor, float]) -> None:
        """Parameters without a cost go to rank 0."""
        self._transport, self._rank, self._ranks = transport, transport.link.rank, transport.link.size
        owners = dict(zip(costs, balance(list(costs.values()), self._ranks), strict=True))
        self.of = {flat: [owners.get(parameter, 0) for parameter in flat.parameters] for flat in flats}

    def _between(self, flat: Flat, positions: Sequence[int], holder: int, owner: int) -> list[Fragment]:
        shard, owners = flat.layout.shard(holder), self.of[flat]
        found = (flat.layout.fragment(position, shard) for position in positions if owners[position] == owner)
        return [fragment for fragment in found if fragment]

    def _move(self, like: Tensor, sources: list[list[Tensor]], targets: list[list[Tensor]], name: str) -> None:
        outgoing = [torch.cat([like[:0], *parts]) for parts in sources]
        sizes = [[part.numel() for part in parts] for parts in targets]
        incoming = self._transport.all_to_all(outgoing, list(map(sum, sizes)), f"moving {name} to or from its owner")
        for parts, received, lengths in zip(targets, incoming, sizes, strict=True):
            for part, values in zip(parts, received.split(lengths) if parts else (), strict=True):
                part.copy_(values)

    def _views(
        self, flat: Flat, positions: Sequence[int], shard: Tensor, wholes: dict[int, Tensor]
    ) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """By rank: the parts of `shard` that it owns, and the parts of `wholes` that lie in its shard."""
        ranks = range(self._ranks)
        held = [[shard[f.in_span] for f in self._between(flat, positions, self._rank, rank)] for rank in ranks]
        owned = [
            [wholes[f.position].view(-1)[f.in_parameter] for f in self._between(flat, positions, rank, self._rank)]
            for rank in ranks
        ]
        return held, owned

    def collect(self, flat: Flat, positions: Sequence[int], shard: Tensor) -> dict[int, Tensor]:
        """The whole tensors, out of every rank's `shard`, of those parameters that this rank owns."""
        wholes = {
            position: shard.new_empty(flat.shapes[position])
            for position in positions
            if self.of[flat][position] == self._rank
        }
        held, owned = self._views(flat, positions, shard, wholes)
        self._move(shard, held, owned, flat.names[0])
        return wholes

    def scatter(self, flat: Flat, positions: Sequence[int], shard: Tensor, wholes: dict[int, Tensor]) -> None:
        held, owned = self._views(flat, positions, shard, wholes)
        self._move(shard, owned, held, flat.names[0])
