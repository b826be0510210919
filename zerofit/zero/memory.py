"""Bytes of model state on this rank: what the plan says, beside what the live buffers hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from zerofit.optim.combined import parts_of
from zerofit.optim.kinds import states_per_weight
from zerofit.zero.model import ShardedModel


class MemoryRow(NamedTuple):
    kind: str
    tier: str
    planned: int
    measured: int


def _mib(count: int) -> str:
    return f"{count / 2**20:,.1f}"


@dataclass(frozen=True)
class MemoryReport:
    """Activations and the model's buffers are not in it. Optimizer state appears with the first step."""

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


def _bytes(tensors: Iterable[Tensor]) -> int:
    """By storage, so that a small view that keeps a large buffer alive counts for all of it."""
    storages = [tensor.untyped_storage() for tensor in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def memory_report(model: ShardedModel) -> MemoryReport:
    optimizers = parts_of(model.updater.optimizer) if model.updater else []
    state = [value for optimizer in optimizers for entry in optimizer.state.values() for value in entry.values()]
    measured = {
        "weights": _bytes(flat.weights for flat in model.flats)
        // (model.world.size if model.policy.maps_weights else 1),
        "gradients": _bytes(accumulator.total for accumulator in model.gradients.accumulators.values()),
        "master": _bytes(flat.master for flat in model.flats if flat.has_copy),
        "optimizer": _bytes(value for value in state if isinstance(value, Tensor) and value.dim()),
        "pool": _bytes(model.pools.buffers()),
    }
    states = {p: states_per_weight(part) for part in optimizers for group in part.param_groups for p in group["params"]}
    planned = model.plan.bytes_by_kind(states)
    rows = tuple(MemoryRow(kind, "device", planned[kind], measured[kind]) for kind in planned)
    return MemoryReport(rows, model.plan.unsharded_bytes(states))
