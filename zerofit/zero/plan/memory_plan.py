"""What a rank will allocate, worked out from shapes alone. The buffers are made from this same plan."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from zerofit.device import Tier
from zerofit.errors import ConfigError
from zerofit.ops import quantising
from zerofit.zero.plan.layout import ALIGNMENT, Layout, round_up
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.split import Split
from zerofit.zero.plan.units import ROOT, UnitMembers, find_units
from zerofit.zero.storage.swap import SECTOR

Purpose = Literal["gather", "staging", "inbox", "sum", "clean"]
Bytes = Counter[tuple[str, Tier]]
"""By kind and tier."""

CHUNKS_IN_FLIGHT = 3
# In elements, so that a shard or a chunk of any dtype is a whole number of sectors.
_ON_DISK_MULTIPLE = SECTOR // 2


class PoolKey(NamedTuple):
    """Flats that are alike share the slots of a pool. The root stays gathered all the time, so it has its own."""

    purpose: Purpose
    dtype: torch.dtype
    trainable: bool
    in_root: bool
    is_split: bool


class PoolPlan(NamedTuple):
    slots: int
    size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class FlatPlan:
    parameters: dict[str, nn.Parameter]
    layout: Layout
    dtype: torch.dtype
    trainable: bool
    in_root: bool
    splits: Mapping[Tensor, Split]
    """Of all its parameters, or empty: what a tensor-parallel group holds whole has flats of its own."""

    def pool_key(self, purpose: Purpose) -> PoolKey:
        in_root = self.in_root and purpose in ("gather", "clean")
        return PoolKey(purpose, self.dtype, self.trainable, in_root, bool(self.splits))


@dataclass(frozen=True)
class UnitPlan:
    name: str
    module: nn.Module
    flats: tuple[FlatPlan, ...]


@dataclass(frozen=True)
class Plan:
    policy: Policy
    ranks: int
    needs_inbox: bool
    units: tuple[UnitPlan, ...]
    replicas: int = 1
    """The groups, each of `ranks` ranks, that hold the same shards."""
    per_host: int = 1
    """The data-parallel ranks on each host, where that is known."""

    @property
    def adding_up_first(self) -> int:
        """The ranks of a host that add up their gradients, so that only one quantised copy leaves it."""
        spans_hosts = self.per_host < self.ranks and not self.ranks % self.per_host
        return self.per_host if self.policy.quantises_gradients and spans_hosts else 1

    def for_groups(self, ranks: int, replicas: int) -> "Plan":
        def repacked(flat: FlatPlan) -> FlatPlan:
            return replace(flat, layout=Layout.pack(flat.layout.sizes, ranks, _shard_multiple(self.policy)))

        units = tuple(replace(unit, flats=tuple(map(repacked, unit.flats))) for unit in self.units)
        return replace(self, ranks=ranks, replicas=replicas, units=units)

    def quantises(self, flat: FlatPlan, what: Literal["weights", "gradients"]) -> bool:
        asked = self.policy.quantises_weights if what == "weights" else self.policy.quantises_gradients
        return asked and self.ranks > 1 and flat.dtype in quantising.DTYPES

    def _packing_bytes(self, flat: FlatPlan) -> int:
        """The int8 buffers of the gathers in flight, and of one reduction with its sum."""
        size, near = flat.layout.size, self.adding_up_first
        gathers = (1 + self.policy.prefetch) * self.quantises(flat, "weights") * quantising.packed_bytes(size)
        if not (flat.trainable and self.quantises(flat, "gradients")):
            return gathers
        on_host = size * self.policy.wire_dtype_for(flat.dtype).itemsize * (1 + self.needs_inbox) + 4 * size // near
        return gathers + 2 * quantising.packed_bytes(size // near) + 4 * flat.layout.shard_size + on_host * (near > 1)

    def flats(self) -> Iterator[FlatPlan]:
        return (flat for unit in self.units for flat in unit.flats)

    def _borrowings(self, flat: FlatPlan) -> Iterator[tuple[Purpose, PoolPlan]]:
        policy, layout = self.policy, flat.layout
        wire = policy.wire_dtype_for(flat.dtype)
        if policy.releases_weights:
            yield "gather", PoolPlan(1 if flat.in_root else 1 + policy.prefetch, layout.size, flat.dtype)
        if policy.weights_tier != "device":
            yield "clean", PoolPlan(1, layout.shard_size, flat.dtype)
        if not flat.trainable:
            return
        if policy.shard_gradients or (self.ranks > 1 and wire != policy.master_dtype(flat.dtype)):
            yield "staging", PoolPlan(1, layout.size, wire)
        if policy.gradient_tier != "device":  # one is added up while the other is on its way out
            yield "sum", PoolPlan(2, layout.shard_size, policy.master_dtype(flat.dtype))
        if self.ranks > 1 and self.needs_inbox and not (policy.shared_memory or self.quantises(flat, "gradients")):
            yield "inbox", PoolPlan(1, layout.size - layout.shard_size, wire)

    def pools(self) -> dict[PoolKey, PoolPlan]:
        borrowers = defaultdict(list)
        for flat in self.flats():
            for purpose, need in self._borrowings(flat):
                borrowers[flat.pool_key(purpose)].append(need)
        return {key: max(needs, key=lambda need: need.size) for key, needs in borrowers.items()}

    def shared_bytes(self) -> tuple[list[int], list[int]]:
        """For shared memory, the size of each flat of weights, and of each buffer that a rank sends from."""
        policy, flats = self.policy, list(self.flats())
        weights = [flat.layout.size * flat.dtype.itemsize for flat in flats if policy.maps_weights]
        whole = [flat for flat in flats if flat.trainable and not policy.shard_gradients]
        buffers = [flat.layout.size * policy.master_dtype(flat.dtype).itemsize for flat in whole]
        return weights, buffers + [
            size * dtype.itemsize for slots, size, dtype in self.pools().values() for _ in range(slots)
        ]

    def chunk_size(self) -> int:
        owned = (flat.layout.shard_size if self.policy.shard_optimizer else flat.layout.size for flat in self.flats())
        return min(round_up(self.policy.chunk_size, _ON_DISK_MULTIPLE), max(owned, default=1))

    def _chunk_bytes(self, flat: FlatPlan, state_bytes: int) -> int:
        """For each element of a chunk, the buffers that a streamed update of this flat takes."""
        policy, master = self.policy, self.policy.master_dtype(flat.dtype)
        arrays = [(policy.weights_tier, flat.dtype.itemsize), (policy.gradient_tier, master.itemsize)]
        arrays += [(policy.state_tier, state_bytes + master.itemsize * (master != flat.dtype))]
        widening = 2 * state_bytes + 8 if policy.bf16_moments else 0  # the moments in fp32, and the table of noise
        return CHUNKS_IN_FLIGHT * sum(size for tier, size in arrays if tier != policy.update_tier) + widening

    def bytes_by_kind(self, state_bytes: Mapping[Tensor, int]) -> Bytes:
        """For one rank, given the bytes of optimizer state for each weight of each parameter."""
        policy, chunk_bytes = self.policy, 0
        total: Bytes = Counter()
        for flat in self.flats():
            kept = {True: flat.layout.shard_size, False: flat.layout.size}
            master, parameters = policy.master_dtype(flat.dtype), flat.parameters.values()
            total["weights", policy.weights_tier] += (
                kept[policy.shard_weights or policy.maps_weights] * flat.dtype.itemsize
            )
            if not flat.trainable:
                continue
            total["gradients", policy.gradient_tier] += kept[policy.shard_gradients] * master.itemsize
            total["master", policy.state_tier] += (
                kept[policy.shard_optimizer] * master.itemsize * (master != flat.dtype)
            )
            states = sum(state_bytes.get(p, 0) * size for p, size in zip(parameters, flat.layout.sizes, strict=True))
            total["optimizer", policy.state_tier] += states // (self.ranks if policy.shard_optimizer else 1)
            chunk_bytes = max(chunk_bytes, self._chunk_bytes(flat, max(state_bytes.get(p, 0) for p in parameters)))
        total["pool", "device"] += sum(slots * size * dtype.itemsize for slots, size, dtype in self.pools().values())
        total["pool", "device"] += max(map(self._packing_bytes, self.flats()), default=0)
        total["pool", policy.update_tier] += chunk_bytes * self.chunk_size()
        return total

    def unsharded_bytes(self, state_bytes: Mapping[Tensor, int]) -> int:
        policy = replace(self.policy, shard_optimizer=False, shard_gradients=False, shard_weights=False)
        by_kind = replace(self, policy=policy).bytes_by_kind(state_bytes)
        return sum(count for (kind, _), count in by_kind.items() if kind != "pool")


def _kept_as_they_are(model: nn.Module) -> set[nn.Parameter]:
    # Buffers keep their dtype, and torch wants a norm's weights in the same one as its running statistics.
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    return {parameter for module in norms for parameter in module.parameters(recurse=False)}


def _named_by(model: nn.Module, patterns: tuple[str, ...]) -> set[nn.Parameter]:
    named, found = dict(model.named_parameters(remove_duplicate=False)), set()
    for pattern in patterns:
        if not (names := [name for name in named if fnmatchcase(name, pattern)]):
            raise ConfigError(
                f'data_types.fp32_parameters: "{pattern}" matches no parameter. A pattern must match a whole name, '
                f'such as "{next(reversed(named), "")}"; * stands for any text.'
            )
        found |= {named[name] for name in names}
    return found


def _shard_multiple(policy: Policy) -> int:
    return _ON_DISK_MULTIPLE if "disk" in (policy.state_tier, policy.weights_tier) else ALIGNMENT


def make_plan(
    model: nn.Module,
    policy: Policy,
    ranks: int,
    *,
    trains: bool,
    needs_inbox: bool,
    replicas: int = 1,
    splits: Mapping[Tensor, Split] | None = None,
) -> Plan:
    splits = splits or {}
    kept, in_fp32 = _kept_as_they_are(model), _named_by(model, policy.fp32_parameters)
    named = model.named_parameters(remove_duplicate=False)
    in_fp32 |= {p for name, p in named if any(fnmatchcase(name, pattern) for pattern in policy.fp32_if_present)}

    def compute_dtype(parameter: nn.Parameter) -> torch.dtype:
        if parameter in in_fp32:
            return policy.master_dtype(parameter.dtype)
        castable = parameter.is_floating_point() and parameter not in kept
        return policy.compute_dtype if policy.compute_dtype and castable else parameter.dtype

    def plan_flat(members: dict[str, nn.Parameter], dtype: torch.dtype, trainable: bool, in_root: bool) -> FlatPlan:
        its: dict[Tensor, Split] = {p: splits[p] for p in members.values() if p in splits}
        sizes = [(its[p].shape_of(its[p].index) if its else p.shape).numel() for p in members.values()]
        return FlatPlan(members, Layout.pack(sizes, ranks, _shard_multiple(policy)), dtype, trainable, in_root, its)

    def plan_unit(index: int, unit: UnitMembers) -> UnitPlan:
        alike: dict[tuple[torch.dtype, bool, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in unit.parameters.items():
            alike[compute_dtype(parameter), trains and parameter.requires_grad, parameter in splits][name] = parameter
        flats = (
            plan_flat(members, dtype, trainable, index == ROOT) for (dtype, trainable, _), members in alike.items()
        )
        return UnitPlan(unit.name, unit.module, tuple(flats))

    return Plan(policy, ranks, needs_inbox, tuple(plan_unit(*unit) for unit in enumerate(find_units(model))), replicas)
