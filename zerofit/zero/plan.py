"""What a rank will allocate, worked out from shapes alone. The buffers are made from this same plan."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from zerofit.errors import ConfigError
from zerofit.zero.layout import Layout
from zerofit.zero.policy import Policy
from zerofit.zero.units import ROOT, UnitMembers, find_units

Purpose = Literal["gather", "staging", "inbox"]


class PoolKey(NamedTuple):
    """Flats that are alike share the slots of a pool. The root stays gathered all the time, so it has its own."""

    purpose: Purpose
    dtype: torch.dtype
    trainable: bool
    in_root: bool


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

    def pool_key(self, purpose: Purpose) -> PoolKey:
        return PoolKey(purpose, self.dtype, self.trainable, self.in_root and purpose == "gather")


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

    def flats(self) -> Iterator[FlatPlan]:
        return (flat for unit in self.units for flat in unit.flats)

    def _borrowings(self, flat: FlatPlan) -> Iterator[tuple[Purpose, PoolPlan]]:
        policy, layout = self.policy, flat.layout
        wire = policy.wire_dtype_for(flat.dtype)
        if policy.releases_weights:
            yield "gather", PoolPlan(1 if flat.in_root else 1 + policy.prefetch, layout.size, flat.dtype)
        if not flat.trainable:
            return
        if policy.shard_gradients or (self.ranks > 1 and wire != policy.master_dtype(flat.dtype)):
            yield "staging", PoolPlan(1, layout.size, wire)
        if self.ranks > 1 and self.needs_inbox and not policy.shared_memory:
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

    def bytes_by_kind(self, optimizer_states: Mapping[Tensor, int]) -> dict[str, int]:
        """For one rank, given how many values the optimizer keeps for each weight of each parameter."""
        policy, total = self.policy, dict.fromkeys(("weights", "gradients", "master", "optimizer"), 0)
        for flat in self.flats():
            kept = {True: flat.layout.shard_size, False: flat.layout.size}
            master = policy.master_dtype(flat.dtype)
            total["weights"] += kept[policy.shard_weights or policy.maps_weights] * flat.dtype.itemsize
            if flat.trainable:
                total["gradients"] += kept[policy.shard_gradients] * master.itemsize
                total["master"] += kept[policy.shard_optimizer] * master.itemsize * (master != flat.dtype)
                states = sum(optimizer_states.get(p, 0) * p.numel() for p in flat.parameters.values())
                total["optimizer"] += states * master.itemsize // (self.ranks if policy.shard_optimizer else 1)
        return total | {"pool": sum(slots * size * dtype.itemsize for slots, size, dtype in self.pools().values())}

    def unsharded_bytes(self, optimizer_states: Mapping[Tensor, int]) -> int:
        policy = replace(self.policy, shard_optimizer=False, shard_gradients=False, shard_weights=False)
        by_kind = replace(self, policy=policy).bytes_by_kind(optimizer_states)
        return sum(by_kind.values()) - by_kind["pool"]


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


def make_plan(model: nn.Module, policy: Policy, ranks: int, *, trains: bool, needs_inbox: bool) -> Plan:
    kept, in_fp32 = _kept_as_they_are(model), _named_by(model, policy.fp32_parameters)

    def compute_dtype(parameter: nn.Parameter) -> torch.dtype:
        if parameter in in_fp32:
            return policy.master_dtype(parameter.dtype)
        castable = parameter.is_floating_point() and parameter not in kept
        return policy.compute_dtype if policy.compute_dtype and castable else parameter.dtype

    def plan_unit(index: int, unit: UnitMembers) -> UnitPlan:
        alike: dict[tuple[torch.dtype, bool], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, parameter in unit.parameters.items():
            alike[compute_dtype(parameter), trains and parameter.requires_grad][name] = parameter
        flats = (
            FlatPlan(members, Layout.pack([p.numel() for p in members.values()], ranks), *kind, index == ROOT)
            for kind, members in alike.items()
        )
        return UnitPlan(unit.name, unit.module, tuple(flats))

    return Plan(policy, ranks, needs_inbox, tuple(plan_unit(*unit) for unit in enumerate(find_units(model))))
