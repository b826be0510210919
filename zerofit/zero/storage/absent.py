"""What a rank has of a flat that only other stages of a pipeline hold: an empty shard.

So all ranks have the same table, and code that reads or writes this rank's fragments finds none.
"""

import torch
from torch import Tensor

from zerofit.comm.transports.base import Transport, Wait
from zerofit.device import Tier
from zerofit.zero.guard import nan_of
from zerofit.zero.hooks import do_nothing
from zerofit.zero.plan.layout import Layout
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat, Values
from zerofit.zero.storage.stores import Store

_NOTHING = slice(0, 0)


class _AbsentArray(ShardedArray):
    def __init__(self, layout: Layout, transport: Transport, store: Store) -> None:
        super().__init__(layout, transport, store)
        self.shard = self.local = _NOTHING


class AbsentFlat(Flat):
    """Its parameters keep their shapes and types, and have no memory. `full_tensors` gets them from their stage."""

    is_absent = True

    def _fill(self, values: Values, master_dtype: torch.dtype, policy: Policy) -> None:
        self.shard = self.local = _NOTHING
        self.persistent, self._viewed, self.viewers, self._nans = frozenset(), [], [], []
        self.weights, self.master = (self.new_shard(dtype, "device") for dtype in (self.plan.dtype, master_dtype))
        nan = nan_of(self.plan.dtype, self._tiers.device.compute)
        for parameter, shape in zip(self.parameters, self.shapes, strict=True):
            parameter.grad, parameter.data = None, nan.expand(shape)

    def array(self, store: Store) -> ShardedArray:
        return _AbsentArray(self.layout, self.transport, store)

    def new_shard(self, dtype: torch.dtype, tier: Tier) -> ShardedArray:
        return self.array(self._tiers.on_device(torch.empty(0, dtype=dtype, device=self._tiers.device.compute)))


class AbsentAccumulator(Accumulator):
    def _allocate(self) -> ShardedArray:
        return self.flat.new_shard(self.flat.master.dtype, "device")

    def add(self, position: int, gradient: Tensor) -> None:
        """Only a script that assigns `.grad` gets here, and the flat's own stage takes that in."""

    def send(self, wanted: bool, activity: str) -> Wait:
        return do_nothing
