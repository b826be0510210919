"""Gathers in FP8, for weights that their layers would cast to it anyway. They change no bit of the result."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor

from zerofit.low_precision import float8
from zerofit.zero.storage.flat import Flat


class Fp8Gathers:
    """A `GatherHook`. A weight travels as the codes that its layer would make, with the scale that its largest
    magnitude gives. What arrives is widened again, in such a way that the layer finds that magnitude and those codes.

    It owns the scales. `WeightSync` has them refreshed whenever the shards were written.
    """

    def __init__(self) -> None:
        self._flats: dict[Tensor, Flat] = {}
        """By parameter."""
        self._largest: dict[Flat, Tensor] = {}
        self._scales: dict[Flat, Tensor] = {}

    def open(self, flats: Iterable[Flat]) -> None:
        """Call it on every rank."""
        self._flats = {parameter: flat for flat in flats for parameter in flat.parameters}
        self.refresh(self._flats)

    @torch.no_grad()
    def refresh(self, written: Collection[Tensor]) -> None:
        """Call it on every rank. It takes one small all-reduce for each group of ranks."""
        if not self._flats:
            return
        stale = dict.fromkeys(self._flats[parameter] for parameter in written if parameter in self._flats)
        for transport in dict.fromkeys(flat.transport for flat in stale):
            flats = [flat for flat in stale if flat.transport is transport]
            mine = torch.cat([_largest_in_shard(flat) for flat in flats])
            by_rank = mine.new_zeros(transport.link.size, len(mine))
            by_rank[transport.link.rank] = mine
            transport.all_reduce(by_rank, "sharing the scales of the FP8 weights")
            for flat, largest in zip(
                flats, by_rank.amax(0).split([len(flat.parameters) for flat in flats]), strict=True
            ):
                self._largest[flat], self._scales[flat] = largest, float8.scales_for(largest, _wire_dtype(flat))

    def before_gather(self, flat: Flat, shard: Tensor) -> Tensor:
        dtype, scales = _wire_dtype(flat), self._scales[flat]
        rows, limit = shard.new_empty(flat.layout.ranks, len(shard), dtype=dtype), torch.finfo(dtype).max
        for position, _, span in flat.layout.fragments(flat.shard):
            rows[flat.transport.link.rank, span] = (shard[span] * scales[position, None]).clamp_(-limit, limit)
        return rows

    def after_gather(self, flat: Flat, rows: Tensor, shards: Tensor) -> None:
        start, values = int(rows.storage_offset()), shards.view(-1).copy_(rows.view(-1))
        # The largest code must come out as the largest magnitude itself. Rounding to 16 bits sees to that, and in a
        # wider type it is made a little too large, and cut.
        is_wide = values.element_size() > 2
        factors = (1 + is_wide * 2**-20) / self._scales[flat]
        for position, _, span in flat.layout.fragments(slice(start, start + len(values))):
            weight = values[span].mul_(factors[position, None])  # with a dimension, so that it stays in fp32
            if is_wide:
                weight.clamp_(-self._largest[flat][position], self._largest[flat][position])

    def close(self) -> None:
        self._flats, self._largest, self._scales = {}, {}, {}


def _wire_dtype(flat: Flat) -> torch.dtype:
    assert isinstance(flat.plan.form, torch.dtype)
    return flat.plan.form


def _largest_in_shard(flat: Flat) -> Tensor:
    """For each parameter. Offloaded weights stay on the host for this."""
    store = flat.weights.store
    shard = store.load("device" if store.tier == "device" else "host")
    largest = shard.new_zeros(len(flat.parameters), dtype=torch.float32)
    for position, _, span in flat.layout.fragments(flat.shard):
        largest[position] = torch.linalg.vector_norm(shard[span], torch.inf)
    return largest.to(store.compute_device)
