"""What a rank will allocate, worked out from shapes alone."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.mesh import Stages
from zerofit.config.mesh import SHARD_AXES, Axes, MeshShape
from zerofit.device import Tier
from zerofit.ops import quantising
from zerofit.zero.plan.flats import ON_DISK_MULTIPLE, FlatPlan, Form, UnitPlan
from zerofit.zero.plan.layout import round_up
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.units import ROOT

Purpose = Literal["gather", "staging", "inbox", "sum", "clean"]
"""What a flat borrows a buffer for: its full weights; its full gradient, to be sent; the other ranks' parts of its
gradient's shard; their sum, on its way to another tier; and a copy of its shard, to see whether that was written."""
RingPurpose = Literal["bounce", "read ahead"]
"""What host buffers beside the disk are for: any transfer to or from a GPU, and the weights of the next gather."""
Bytes = Counter[tuple[str, Tier]]
"""By kind and tier."""

CHUNKS_IN_FLIGHT = 3
RING_BUFFERS = 2
BOUNCE_BYTES = 1 << 23
"""At least."""
BOUNCE_RING_BYTES = RING_BUFFERS * BOUNCE_BYTES


class PoolKey(NamedTuple):
    """Flats that are alike share the slots of a pool."""

    purpose: Purpose
    dtype: torch.dtype
    trainable: bool
    is_split: bool
    form: Form
    shard_axes: Axes
    owner: int | None
    """The index of a unit that has the pool to itself."""


class PoolPlan(NamedTuple):
    slots: int
    size: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Plan:
    """The engine allocates by it, and the planner and the tuner predict by it, so the two cannot disagree."""

    policy: Policy
    mesh: MeshShape
    units: tuple[UnitPlan, ...]
    needs_inbox: bool
    """Whether the transport needs a buffer to receive into, when it reduces."""
    per_host: int = 1
    """The data-parallel ranks on each host, where that is known."""
    whole: Mapping[str, int] = field(default_factory=dict)
    """By name, the bytes of the tensors that are in no flat, and so lie in full on every rank's device."""
    stage: int = 0
    """This rank's, in a pipeline. Every rank knows all units, and has values only for the flats of its stage."""
    stage_of_buffer: Mapping[str, int] = field(default_factory=dict)
    """In a pipeline, by name: the stage whose passes keep a block's buffer up to date."""

    def all_flats(self) -> Iterator[FlatPlan]:
        return (flat for unit in self.units for flat in unit.flats)

    def flats(self) -> Iterator[FlatPlan]:
        return filter(self.holds, self.all_flats())

    def holds(self, flat: FlatPlan) -> bool:
        return self.stage in flat.stages

    @functools.cached_property
    def blocks(self) -> list[int]:
        """The indices of this stage's units, without the root."""
        return list(dict.fromkeys(flat.unit for flat in self.flats() if flat.unit != ROOT))

    @property
    def ties(self) -> list[Stages]:
        return list(dict.fromkeys(flat.stages for flat in self.all_flats() if len(flat.stages) > 1))

    @property
    def ranks(self) -> int:
        """That share the shards of a unit with the usual group."""
        return self.mesh.shard

    @property
    def shard_groups(self) -> list[Axes]:
        """The usual one, and any others that units name."""
        return list(dict.fromkeys([SHARD_AXES, *(flat.shard_axes for flat in self.all_flats())]))

    def replicas_of(self, flat: FlatPlan) -> int:
        """How many groups hold the same shards of it."""
        return self.mesh.size(self.mesh.data_axes - flat.axes) * len(flat.stages)

    def on_mesh(self, mesh: MeshShape) -> "Plan":
        units = (
            replace(unit, flats=tuple(flat.on_mesh(mesh, self.policy) for flat in unit.flats)) for unit in self.units
        )
        return replace(self, mesh=mesh, units=tuple(units))

    def quantises(self, flat: FlatPlan, what: Literal["weights", "gradients"]) -> bool:
        of_weights = self.policy.quantises_weights and flat.form == "plain"
        asked = of_weights if what == "weights" else self.policy.quantises_gradients
        return asked and flat.layout.ranks > 1 and flat.dtype in quantising.DTYPES

    def gathers_in_fp8(self, flat: FlatPlan) -> bool:
        is_gathered = self.policy.reshards_weights and flat.layout.ranks > 1 and not flat.is_all_small
        return is_gathered and isinstance(flat.form, torch.dtype)

    def all_reduces(self, flat: FlatPlan) -> bool:
        """Whether its gradient takes one all-reduce, and not a reduce-scatter with an all-gather in the step."""
        needs_shards = self.policy.shard_optimizer or self.policy.shared_memory or self.quantises(flat, "gradients")
        return not needs_shards and flat.layout.ranks > 1 and self.replicas_of(flat) == 1

    @property
    def adding_up_first(self) -> int:
        """The ranks of a host that add up their gradients, so that only one quantised copy leaves it."""
        spans_hosts = self.per_host < self.ranks and not self.ranks % self.per_host
        return self.per_host if self.policy.quantises_gradients and spans_hosts else 1

    def stays_unsharded(self, unit: int) -> bool:
        """Whether a unit stays from its first use until the step: the root, and the last `unsharded_units` blocks."""
        return unit == ROOT or unit in self.blocks[::-1][: self.policy.unsharded_units]

    def pool_key(self, flat: FlatPlan, purpose: Purpose) -> PoolKey:
        owner = flat.unit if purpose in ("gather", "clean") and self.stays_unsharded(flat.unit) else None
        return PoolKey(purpose, flat.dtype, flat.trainable, bool(flat.splits), flat.form, flat.shard_axes, owner)

    def purposes_of(self, flat: FlatPlan) -> list[Purpose]:
        return [purpose for purpose, _ in self._borrowings(flat)] if self.holds(flat) else []

    def pools(self) -> dict[PoolKey, PoolPlan]:
        borrowers = defaultdict(list)
        for flat in self.flats():
            for purpose, need in self._borrowings(flat):
                borrowers[self.pool_key(flat, purpose)].append(need)
        return {key: max(needs, key=lambda need: need.size) for key, needs in borrowers.items()}

    def _borrowings(self, flat: FlatPlan) -> Iterator[tuple[Purpose, PoolPlan]]:
        policy, layout = self.policy, flat.layout
        if policy.reshards_weights and not flat.is_all_small:
            slots = 1 if self.stays_unsharded(flat.unit) else 1 + policy.prefetch
            yield "gather", PoolPlan(slots, layout.size, flat.dtype)
        if policy.weights_tier != "device" and not flat.is_all_small:
            yield "clean", PoolPlan(1, layout.shard_size, flat.dtype)
        if not flat.trainable:
            return
        wire, master, has_peers = policy.wire_dtype_for(flat.dtype), policy.master_dtype(flat.dtype), layout.ranks > 1
        if policy.shard_gradients or (has_peers and wire != master):
            yield "staging", PoolPlan(1, layout.size, wire)
        if policy.gradient_tier != "device":  # one is added up while the other is on its way out
            yield "sum", PoolPlan(2, layout.shard_size, master)
        receives_shards = not (policy.shared_memory or self.quantises(flat, "gradients") or self.all_reduces(flat))
        if has_peers and self.needs_inbox and receives_shards:
            yield "inbox", PoolPlan(1, layout.size - layout.shard_size, wire)

    def rings(self) -> dict[RingPurpose, int]:
        """The bytes of each of their buffers."""
        policy, blocks = self.policy, [self.units[index] for index in self.blocks]
        rings: dict[RingPurpose, int] = {}
        if policy.has_host_tier and "disk" in (policy.state_tier, policy.weights_tier):
            # With room for a block's gradient, its transfer can run beside the next block's backward.
            flats = [
                flat for unit in blocks for flat in unit.flats if flat.trainable and policy.gradient_tier == "disk"
            ]
            totals = [flat.layout.shard_size * policy.master_dtype(flat.dtype).itemsize for flat in flats]
            rings["bounce"] = max([BOUNCE_BYTES, *totals])
        # A CPU that has no gather to wait for reads straight into the unit's buffer.
        if blocks and policy.weights_tier == "disk" and (policy.has_host_tier or self.ranks > 1):
            rings["read ahead"] = max(map(_shard_bytes, blocks))
        return {purpose: size for purpose, size in rings.items() if size}

    def shared_bytes(self) -> tuple[list[int], list[int]]:
        """For shared memory, the size of each flat of weights, and of each buffer that a rank sends from."""
        policy, weights, buffers = self.policy, [], []
        for flat in self.flats():
            if policy.maps_weights:
                weights.append(flat.layout.size * flat.dtype.itemsize)
            if flat.trainable and not policy.shard_gradients:
                buffers.append(flat.layout.size * policy.master_dtype(flat.dtype).itemsize)
        for pool in self.pools().values():
            buffers += [pool.size * pool.dtype.itemsize] * pool.slots
        return weights, buffers

    def chunk_size(self) -> int:
        """The elements that a streamed update takes at a time."""
        # Of all stages, since it decides the noise of stochastic rounding, and a tied weight must round alike in each.
        largest = max((_kept(flat, self.policy.shard_optimizer) for flat in self.all_flats()), default=1)
        return min(round_up(self.policy.chunk_size, ON_DISK_MULTIPLE), largest)

    def bytes_by_kind(self, state_bytes: Mapping[Tensor, float]) -> Bytes:
        """For one rank, given the bytes of optimizer state for each weight of each parameter."""
        policy, chunk_bytes = self.policy, 0
        total: Bytes = Counter()
        if self.whole:
            total["replicated", "device"] = sum(self.whole.values())
        for flat in self.flats():
            shards_weights = policy.shard_weights or policy.maps_weights
            total["weights", policy.weights_tier] += _kept(flat, shards_weights) * flat.dtype.itemsize
            if policy.reshards_weights and flat.small:
                total["weights", "device"] += flat.small_size * flat.dtype.itemsize
            if not flat.trainable:
                continue
            master = policy.master_dtype(flat.dtype)
            total["gradients", policy.gradient_tier] += _kept(flat, policy.shard_gradients) * master.itemsize
            total["master", policy.state_tier] += _kept(flat, policy.shard_optimizer) * self._master_width(flat)
            widths = [state_bytes.get(parameter, 0) for parameter in flat.parameters.values()]
            states = int(sum(width * size for width, size in zip(widths, flat.layout.sizes, strict=True)))
            total["optimizer", policy.state_tier] += states // flat.layout.ranks if policy.shard_optimizer else states
            chunk_bytes = max(chunk_bytes, self._chunk_bytes(flat, int(max(widths))))
        total["pool", "device"] += sum(pool.slots * pool.size * pool.dtype.itemsize for pool in self.pools().values())
        total["pool", "device"] += max(map(self._packing_bytes, self.flats()), default=0)
        total["pool", policy.host_tier] += RING_BUFFERS * sum(self.rings().values())
        total["pool", policy.update_tier] += chunk_bytes * self.chunk_size()
        return total

    def freed_gradient_bytes(self) -> int:
        """In steps of one backward pass, those that are not there yet when it begins."""
        return self.bytes_by_kind({})["gradients", "device"] if self.policy.frees_gradients else 0

    def unsharded_bytes(self, state_bytes: Mapping[Tensor, float]) -> int:
        policy = replace(self.policy, shard_optimizer=False, shard_gradients=False, shard_weights=False)
        by_kind = replace(self, policy=policy).bytes_by_kind(state_bytes)
        return sum(count for (kind, _), count in by_kind.items() if kind != "pool")

    def _master_width(self, flat: FlatPlan) -> int:
        """0 where the compute weights are the master."""
        master = self.policy.master_dtype(flat.dtype)
        return 0 if master == flat.dtype else master.itemsize

    def _chunk_bytes(self, flat: FlatPlan, state_bytes: int) -> int:
        """For each element of a chunk, the buffers that a streamed update of this flat takes."""
        policy = self.policy
        arrays = [
            (policy.weights_tier, flat.dtype.itemsize),
            (policy.gradient_tier, policy.master_dtype(flat.dtype).itemsize),
            (policy.state_tier, state_bytes + self._master_width(flat)),
        ]
        widening = 2 * state_bytes + 8 if policy.bf16_moments else 0  # the moments in fp32, and the table of noise
        return CHUNKS_IN_FLIGHT * sum(width for tier, width in arrays if tier != policy.update_tier) + widening

    def _packing_bytes(self, flat: FlatPlan) -> int:
        """The 8-bit buffers of the gathers in flight, and of one reduction with its sum."""
        size, total = flat.layout.size, 0
        if self.quantises(flat, "weights"):
            total += (1 + self.policy.prefetch) * quantising.packed_bytes(size)
        elif self.gathers_in_fp8(flat):
            total += (1 + self.policy.prefetch) * size
        if flat.trainable and self.quantises(flat, "gradients"):
            near = self.adding_up_first
            total += 2 * quantising.packed_bytes(size // near) + 4 * flat.layout.shard_size
            if near > 1:  # the gradient in the host's order, the inbox for it, and the host's sum
                copies = 2 if self.needs_inbox else 1
                total += copies * size * self.policy.wire_dtype_for(flat.dtype).itemsize + 4 * size // near
        return total


def _shard_bytes(unit: UnitPlan) -> int:
    return sum(flat.layout.shard_size * flat.dtype.itemsize for flat in unit.flats)


def _kept(flat: FlatPlan, sharded: bool) -> int:
    """The elements that a rank keeps of one kind of state."""
    return flat.layout.shard_size if sharded else flat.layout.size
