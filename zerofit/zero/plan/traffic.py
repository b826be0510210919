"""What one rank moves under a plan, in each micro-batch and once in a step. Pure arithmetic."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple, get_args

from torch import Tensor

from zerofit.config.mesh import EXPERT_AXES, MeshShape
from zerofit.device import Tier
from zerofit.ops.quantising import BLOCK, BLOCK_BYTES
from zerofit.zero.plan.flats import FlatPlan, UnitPlan
from zerofit.zero.plan.memory_plan import Plan

_PACKED = BLOCK_BYTES / BLOCK

Move = Literal["collectives", "gather", "reduce", "between", "host", "disk", "copy", "update", "rebinds"]
"""The count of collectives; bytes sent by gathers and by reductions in a group, and between groups or hosts; bytes
between the device and the host, and to and from the disk; bytes read and written by copies on the device, and by the
optimizer; and the count of parameters that are pointed at gathered weights."""


class Traffic(NamedTuple):
    per_pass: Counter[Move]
    once: Counter[Move]
    """In one of a step's passes."""
    update: Counter[Move]

    def in_a_step(self, move: Move, passes: int) -> int:
        return passes * self.per_pass[move] + self.once[move] + self.update[move]


def _fetch(moves: Counter[Move], tier: Tier, size: int, has_host_tier: bool) -> None:
    if tier != "device" and has_host_tier:
        moves["host"] += size
    if tier == "disk":
        moves["disk"] += size


def _collective(moves: Counter[Move], kind: Move, flat: FlatPlan, width: float) -> None:
    if flat.layout.ranks > 1:
        moves["collectives"] += 1
    moves[kind] += int((flat.layout.size - flat.layout.shard_size) * width)


def _gathered_width(plan: Plan, flat: FlatPlan) -> float:
    if plan.gathers_in_fp8(flat):
        return 1
    return _PACKED if plan.quantises(flat, "weights") else flat.dtype.itemsize


def _weights(plan: Plan, traffic: Traffic, has_host_tier: bool) -> None:
    # Of the blocks that take turns, the last stays from its forward to its backward, and the first from its backward
    # to the next forward.
    taking_turns = [index for index in plan.blocks if not plan.stays_unsharded(index)]
    for index, unit in enumerate(plan.units):
        first, last = index in taking_turns[:1], index in taking_turns[-1:]
        per_pass, once = (0, 1) if plan.stays_unsharded(index) else (2 - first - last, int(first))
        for flat in (flat for flat in unit.flats if plan.holds(flat) and not flat.is_all_small):
            for moves in [traffic.per_pass] * per_pass + [traffic.once] * once:
                shard = flat.layout.shard_size * flat.dtype.itemsize
                _collective(moves, "gather", flat, _gathered_width(plan, flat))
                _fetch(moves, plan.policy.weights_tier, shard, has_host_tier)
                moves["rebinds"] += len(flat.parameters) - len(flat.small)
                moves["copy"] += 3 * shard  # into the buffer, and after a forward pass back again


def _persistent_weights(plan: Plan, moves: Counter[Move]) -> None:
    """After the update, an all-reduce for each kind of flat."""
    flats = [flat for flat in plan.flats() if flat.trainable and flat.small and flat.layout.ranks > 1]
    moves["collectives"] += len({(flat.dtype, flat.shard_axes) for flat in flats})
    for flat in flats:
        moves["gather"] += 2 * flat.small_size * flat.dtype.itemsize * (flat.layout.ranks - 1) // flat.layout.ranks


def _gradients(plan: Plan, flat: FlatPlan, traffic: Traffic, has_host_tier: bool) -> None:
    policy, layout = plan.policy, flat.layout
    wide, wire = policy.master_dtype(flat.dtype).itemsize, policy.wire_dtype_for(flat.dtype).itemsize
    moves = traffic.per_pass if policy.shard_gradients else traffic.once
    if plan.quantises(flat, "gradients") and (near := plan.adding_up_first) > 1:
        moves["collectives"] += 2
        moves["reduce"] += (layout.size - layout.size // near) * wire
        moves["between"] += int((layout.size // near - layout.shard_size) * _PACKED)
    elif plan.all_reduces(flat):
        _collective(moves, "reduce", flat, 2 * wire)
    else:
        _collective(moves, "reduce", flat, _PACKED if plan.quantises(flat, "gradients") else wire)
    if (replicas := plan.replicas_of(flat)) > 1:  # an all-reduce
        averaging = traffic.once if policy.averages_in_backward else traffic.update
        averaging["collectives"] += 1
        averaging["between"] += 2 * layout.shard_size * wire * (replicas - 1) // replicas
        _fetch(averaging, policy.gradient_tier, 2 * layout.shard_size * wide, has_host_tier)
    moves["copy"] += layout.shard_size * (wire + 2 * wide)
    if plan.needs_inbox:
        moves["copy"] += layout.size * wire
    # A sharded gradient waits and is then copied to be sent. A full one is added up while it is still in the cache.
    traffic.per_pass["copy"] += layout.size * (flat.dtype.itemsize + wire if policy.shard_gradients else 2 * wide)
    # Each pass reads the sum so far and writes it back. The first has nothing to read.
    _fetch(traffic.per_pass, policy.gradient_tier, 2 * layout.shard_size * wide, has_host_tier)
    _fetch(traffic.once, policy.gradient_tier, -layout.shard_size * wide, has_host_tier)


def _update(plan: Plan, flat: FlatPlan, traffic: Traffic, state: int) -> None:
    policy, layout, moves = plan.policy, flat.layout, traffic.update
    local = layout.shard_size if policy.shard_optimizer else layout.size
    wide = policy.master_dtype(flat.dtype).itemsize
    master = 0 if wide == flat.dtype.itemsize else wide
    arrays = (policy.weights_tier, 2 * flat.dtype.itemsize), (policy.gradient_tier, wide)
    for tier, width in (*arrays, (policy.state_tier, 2 * (state + master))):
        moves["update"] += local * width
        if tier == "disk":
            moves["disk"] += local * width
        elif tier == "device" and policy.update_tier == "host":
            moves["host"] += local * width
    if not (policy.shard_optimizer or plan.all_reduces(flat)):
        _collective(moves, "gather", flat, wide)
    elif policy.gathers_new_weights:  # beside the next forward pass
        _collective(traffic.once, "gather", flat, flat.dtype.itemsize)


def traffic_of(plan: Plan, state_bytes: Mapping[Tensor, float], *, has_host_tier: bool) -> Traffic:
    traffic = Traffic(Counter(), Counter(), Counter())
    if plan.policy.reshards_weights:
        _weights(plan, traffic, has_host_tier)
        _persistent_weights(plan, traffic.update)
    for flat in plan.flats():
        if flat.trainable:
            _gradients(plan, flat, traffic, has_host_tier)
            _update(plan, flat, traffic, int(max(state_bytes.get(p, 0) for p in flat.parameters.values())))
    return traffic


class BetweenHosts:
    """Of what a rank sends, the mean that goes to other hosts. `per_host` counts a host's data-parallel ranks."""

    def __init__(self, plan: Plan, state_bytes: Mapping[Tensor, float], per_host: int) -> None:
        mesh = plan.mesh
        self._ties_leave = bool(plan.ties) and mesh.pipeline * mesh.data_parallel > per_host
        per_host = min(per_host, mesh.data_parallel)
        self._share_of_tokens = max(mesh.expert - per_host, 0) / max(mesh.expert - 1, 1)
        # The ranks that have the same experts are like a smaller job, with fewer of them on each host.
        of_experts = replace(_only(plan, experts=True), mesh=MeshShape(**mesh.sizes | {"expert": 1}))
        jobs = (_only(plan, experts=False), per_host), (of_experts, max(per_host // mesh.expert, 1))
        self._jobs = [(job, traffic_of(job, state_bytes, has_host_tier=True), near) for job, near in jobs]

    def in_a_step(self, passes: int, sent_to_experts: int) -> int:
        total = int(sent_to_experts * self._share_of_tokens)
        for plan, traffic, per_host in self._jobs:
            sent = {move: traffic.in_a_step(move, passes) for move in get_args(Move)}
            total += _leaving_the_host(plan, sent, per_host, ties_leave=self._ties_leave)
        return total


def _only(plan: Plan, *, experts: bool) -> Plan:
    def chosen(unit: UnitPlan) -> tuple[FlatPlan, ...]:
        return tuple(flat for flat in unit.flats if (flat.split_axes == EXPERT_AXES) == experts)

    return replace(plan, units=tuple(replace(unit, flats=chosen(unit)) for unit in plan.units))


def _leaving_the_host(plan: Plan, sent: Mapping[Move, int], per_host: int, *, ties_leave: bool) -> int:
    """A ring, as NCCL's, leaves a host at one of its ranks. Over gloo, or quantised, a rank sends to each other."""
    near = min(plan.ranks, per_host)
    direct = (plan.ranks - near) / max(plan.ranks - 1, 1)
    ring = 1 / near if plan.ranks > near else 0.0
    gathers = direct if plan.needs_inbox else ring
    if plan.adding_up_first > 1:
        return int(sent["gather"] * gathers + sent["between"])
    reductions = direct if plan.policy.quantises_gradients else gathers
    groups_on_host = max(per_host // plan.ranks, 1)
    replicas_leave = plan.mesh.data_parallel // plan.ranks > groups_on_host
    between = sent["between"] / groups_on_host if replicas_leave or ties_leave else 0.0
    return int(sent["gather"] * gathers + sent["reduce"] * reductions + between)
