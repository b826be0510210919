"""Sorts each unit's parameters into flats, and lays those out."""

import math
from collections import defaultdict
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from zerofit.comm.mesh import Stages
from zerofit.config.mesh import SHARD_AXES, Axes, MeshShape
from zerofit.errors import ConfigError, ZerofitError
from zerofit.low_precision import float8
from zerofit.zero.plan.layout import ALIGNMENT, SECTOR, Layout, round_up
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.split import Split
from zerofit.zero.plan.units import find_units

ON_DISK_MULTIPLE = SECTOR // 2
"""In elements, so that a shard or a chunk of a floating-point type is a whole number of sectors."""

Form = Literal["plain", "packed"] | torch.dtype
"""Ordinary weights; parts of packed ones, whose bits nothing may change; or the FP8 type in which they can travel."""


class FlatKind(NamedTuple):
    """The parameters of a unit that agree in this share a flat."""

    dtype: torch.dtype
    trainable: bool
    split_axes: Axes
    form: Form
    stages: Stages


@dataclass(frozen=True)
class FlatPlan:
    parameters: dict[str, Tensor]
    layout: Layout
    dtype: torch.dtype
    trainable: bool
    unit: int
    """Its index."""
    shard_axes: Axes
    """Its unit's, without `split_axes`. They name the group of ranks that share its shards."""
    splits: Mapping[Tensor, Split]
    """Of all its parameters, or empty: what is not split has flats of its own."""
    small: frozenset[int] = frozenset()
    """The positions of the parameters that are persistent, if the policy reshards weights."""
    form: Form = "plain"
    stages: Stages = (0,)
    """The pipeline stages that hold it. Each of several makes a part of its gradient."""

    @property
    def split_axes(self) -> Axes:
        return next((split.axes for split in self.splits.values()), frozenset())

    @property
    def axes(self) -> Axes:
        """Ranks along these hold different elements of it. Its summed gradient is that of all their batches."""
        return self.shard_axes | self.split_axes

    @property
    def is_all_small(self) -> bool:
        return len(self.small) == len(self.parameters)

    @property
    def small_size(self) -> int:
        return sum(round_up(self.layout.sizes[position], ALIGNMENT) for position in self.small)

    def on_mesh(self, mesh: MeshShape, policy: Policy) -> "FlatPlan":
        return replace(self, layout=_pack(list(self.layout.sizes), self.dtype, mesh.size(self.shard_axes), policy))


@dataclass(frozen=True)
class UnitPlan:
    name: str
    module: nn.Module
    flats: tuple[FlatPlan, ...]
    packed: Mapping[Tensor, list[Tensor]] = field(default_factory=dict)
    """Its packed weights, each with the parts that stand for it in the flats."""


def _pack(sizes: list[int], dtype: torch.dtype, ranks: int, policy: Policy) -> Layout:
    uses_disk = "disk" in (policy.state_tier, policy.weights_tier)
    on_disk = SECTOR if dtype.itemsize == 1 else ON_DISK_MULTIPLE
    return Layout.pack(sizes, ranks, on_disk if uses_disk else ALIGNMENT)


def _kept_in_fp32(model: nn.Module, policy: Policy) -> set[nn.Parameter]:
    named, found = dict(model.named_parameters(remove_duplicate=False)), set()
    for pattern in (*policy.fp32_parameters, *policy.fp32_if_present):
        names = [name for name in named if fnmatchcase(name, pattern)]
        if not names and pattern in policy.fp32_parameters:
            raise ConfigError(
                f'data_types.fp32_parameters: "{pattern}" matches no parameter. A pattern must match a whole name, '
                f'such as "{next(reversed(named), "")}"; * stands for any text.'
            )
        found |= {named[name] for name in names}
    return found


def _compute_dtypes(model: nn.Module, policy: Policy) -> dict[Tensor, torch.dtype]:
    # Buffers keep their dtype, and torch wants a norm's weights in the same one as its running statistics.
    norms = (module for module in model.modules() if getattr(module, "track_running_stats", False))
    kept_as_they_are = {parameter for module in norms for parameter in module.parameters(recurse=False)}
    in_fp32 = _kept_in_fp32(model, policy)
    dtypes: dict[Tensor, torch.dtype] = {}
    for parameter in model.parameters():
        if parameter in in_fp32:
            dtypes[parameter] = policy.master_dtype(parameter.dtype)
        elif policy.compute_dtype and parameter.is_floating_point() and parameter not in kept_as_they_are:
            dtypes[parameter] = policy.compute_dtype
        else:
            dtypes[parameter] = parameter.dtype
    return dtypes


def _small_parameters(model: nn.Module, policy: Policy, never: Container[Tensor]) -> set[Tensor]:
    small: set[Tensor] = set()
    room = math.inf if policy.persistence_limit is None else policy.persistence_limit
    for parameter in model.parameters():
        if 0 < parameter.numel() <= min(policy.persistence_threshold, room) and parameter not in never:
            small.add(parameter)
            room -= parameter.numel()
    return small


def plan_units(
    model: nn.Module,
    policy: Policy,
    mesh: MeshShape,
    *,
    trains: bool,
    splits: Mapping[Tensor, Split],
    shard_axes: Mapping[str, Axes],
    stages: Mapping[Tensor, Stages],
) -> tuple[UnitPlan, ...]:
    """`shard_axes` has, by name, the units that are sharded over other axes of the mesh than the usual ones."""
    dtypes, units = _compute_dtypes(model, policy), find_units(model)
    for name, axes in shard_axes.items():
        if name not in (unit.name for unit in units) or not axes <= mesh.data_axes:
            raise ZerofitError(
                f"{name} cannot be sharded over {sorted(axes)}. The units are {[unit.name for unit in units]}, and "
                f"the axes {sorted(mesh.data_axes)}."
            )
    forms: dict[Tensor, Form] = {**float8.wire_dtypes(model)}
    parts = {each for unit in units for weight, its in unit.packed.items() for each in (weight, *its)}
    forms.update(dict.fromkeys(parts, "packed"))
    dtypes |= {part: part.dtype for part in parts}
    weight_of = {part: weight for unit in units for weight, its in unit.packed.items() for part in its}
    plans, small = [], _small_parameters(model, policy, never={*splits, *parts})
    for index, unit in enumerate(units):
        by_kind: dict[FlatKind, dict[str, Tensor]] = defaultdict(dict)
        for name, parameter in unit.parameters.items():
            trainable, form = trains and parameter.requires_grad, forms.get(parameter, "plain")
            split_axes = splits[parameter].axes if parameter in splits else frozenset()
            kind = FlatKind(
                dtypes[parameter], trainable, split_axes, form, stages.get(weight_of.get(parameter, parameter), (0,))
            )
            by_kind[kind][name] = parameter
        flats = []
        for kind, members in by_kind.items():
            axes = shard_axes.get(unit.name, SHARD_AXES) - kind.split_axes
            own_splits: dict[Tensor, Split] = {p: splits[p] for p in members.values() if kind.split_axes}
            sizes = [(splits[p].own_shape if kind.split_axes else p.shape).numel() for p in members.values()]
            layout = _pack(sizes, kind.dtype, mesh.size(axes), policy)
            positions = frozenset(position for position, each in enumerate(members.values()) if each in small)
            dtype, trainable, _, form, held_by = kind
            flats.append(FlatPlan(members, layout, dtype, trainable, index, axes, own_splits, positions, form, held_by))
        plans.append(UnitPlan(unit.name, unit.module, tuple(flats), unit.packed))
    return tuple(plans)
