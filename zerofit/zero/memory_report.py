"""Bytes of model state on this rank: what the plan says, beside what the live buffers hold."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from zerofit.config.mesh import SHARD_AXES
from zerofit.optim.blockwise import is_blockwise
from zerofit.optim.kinds import state_bytes
from zerofit.torch_internals import plain_parts
from zerofit.zero.model import ShardedModel
from zerofit.zero.plan.memory_plan import Bytes
from zerofit.zero.plan.owners import bytes_for_owning
from zerofit.zero.plan.units import whole_tensors
from zerofit.zero.step.updater import Updater
from zerofit.zero.storage.stores import Stored


class MemoryRow(NamedTuple):
    kind: str
    tier: str
    planned: int
    measured: int


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f}"


@dataclass(frozen=True)
class MemoryReport:
    """Activations are not in it, nor small buffers. Optimizer state appears with the first step. On a GPU the pool,
    and without accumulation the gradients, are there only while they are in use."""

    rows: tuple[MemoryRow, ...]
    unsharded: int
    """What one rank would hold at stage 0, without the pool."""

    @property
    def planned(self) -> int:
        return sum(row.planned for row in self.rows)

    @property
    def measured(self) -> int:
        return sum(row.measured for row in self.rows)

    def __str__(self) -> str:
        lines = [
            ("kind", "tier", "planned MiB", "measured MiB"),
            *((row.kind, row.tier, _mib(row.planned), _mib(row.measured)) for row in self.rows),
            ("total", "", _mib(self.planned), _mib(self.measured)),
            ("unsharded", "", _mib(self.unsharded), ""),
        ]
        return "\n".join(f"{kind:<10} {tier:<7} {plan:>12} {live:>13}".rstrip() for kind, tier, plan, live in lines)


def _measure_optimizer(model: ShardedModel, updater: Updater, measured: Bytes) -> None:
    values = [value for part in updater.state.reaches for entry in part.state.values() for value in entry.values()]
    for store in {value.store for value in values if isinstance(value, Stored)}:
        measured["optimizer", store.tier] += store.nbytes
    parts = (part for value in values if isinstance(value, Tensor) for part in plain_parts(value).values())
    tensors = {part.untyped_storage(): part for part in parts if part.dim()}
    update_tier = model.plan.policy.update_tier
    for storage, tensor in tensors.items():
        on_host = tensor.device != model.world.device or update_tier == "host" or "optimizer" in model.offloader.kinds
        measured["optimizer", "host" if on_host else "device"] += storage.nbytes()
    if updater.streamed:
        measured["pool", update_tier] += sum(each.nbytes for each in updater.streamed.scratch.values())


def memory_report(model: ShardedModel) -> MemoryReport:
    policy = model.plan.policy
    measured: Bytes = Counter()
    sharers = model.world.size if policy.maps_weights else 1
    for flat in model.table.flats:
        weights, master = flat.weights.store, flat.master.store
        measured["weights", weights.tier] += weights.nbytes // sharers
        if master is not weights:
            measured["master", master.tier] += master.nbytes
    measured["replicated", "device"] += sum(whole_tensors(model.table.module).values()) if model.plan.whole else 0
    measured["weights", "device"] += model.weight_sync.persistent.nbytes
    for accumulator in model.reducer.accumulators.values():
        if accumulator.is_allocated:
            measured["gradients", accumulator.total.store.tier] += accumulator.total.store.nbytes
    for kind, state in model.state.per_parameter.items():
        for array in state.arrays.values():
            measured[kind, array.store.tier] += array.store.nbytes
    measured["pool", "device"] += sum(buffer.nbytes for buffer in model.pools.buffers())
    for purpose in model.plan.rings():
        measured["pool", policy.host_tier] += sum(buffer.nbytes for buffer in model.tiers.rings[purpose].buffers)
    if model.updater:
        _measure_optimizer(model, model.updater, measured)
    widths = state_bytes(model.updater.state.reaches if model.updater else {}, policy.bf16_moments)
    planned = model.plan.bytes_by_kind(widths)
    if model.updater and any(map(is_blockwise, model.updater.state.reaches)):
        owning = bytes_for_owning(model.plan, model.updater.state.reaches, model.mesh.index(SHARD_AXES))
        planned["optimizer", policy.state_tier] += owning["optimizer", policy.state_tier]
    rows = (MemoryRow(*key, planned[key], measured[key]) for key in {**planned, **measured})
    return MemoryReport(tuple(row for row in rows if row.planned or row.measured), model.plan.unsharded_bytes(widths))
