"""What the engine's plan says that one rank holds and moves under a sharding."""

from collections import Counter
from dataclasses import replace

from zerofit.autotuning.findings import Footprint
from zerofit.config import Config
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.kinds import state_bytes
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.plan.traffic import traffic_of

Parts = list[tuple[Sizing, Plan]]
"""All engines in a process. The first is the one that trains."""


def _seen_of_others(plan: Plan) -> int:
    """RSS counts all shared memory that a rank touches, and its own weights twice since it maps them twice."""
    policy = plan.policy
    if not policy.shared_memory:
        return 0
    weights, buffers = plan.shared_bytes()
    return sum(weights) + sum(buffers) * (plan.ranks - 1) // plan.ranks * (1 if policy.shard_optimizer else 2)


def _bytes_by_tier(sizing: Sizing, plan: Plan) -> Counter[str]:
    tiers = Counter(device=_seen_of_others(plan))
    for (_, tier), count in sizing.bytes_of(plan).items():
        tiers[tier] += count
    return tiers


def footprint_of(parts: Parts, config: Config) -> Footprint:
    """In a pipeline, that of the fullest stage."""
    (sizing, plan), *others = [(sizing, sizing.replan(plan, config)) for sizing, plan in parts]
    stages = [replace(plan, stage=stage) for stage in range(plan.mesh.pipeline)]
    tiers, plan = max(((_bytes_by_tier(sizing, each), each) for each in stages), key=lambda pair: pair[0]["device"])
    for other in others:
        tiers += _bytes_by_tier(*other)
    policy = plan.policy
    traffic = traffic_of(plan, state_bytes(sizing.reaches, policy.bf16_moments), has_host_tier=sizing.has_host_tier)
    per_pass, once, update = ({str(move): count for move, count in moves.items() if count} for moves in traffic)
    return Footprint(
        device=tiers["device"],
        host=tiers["host"],
        disk=tiers["disk"],
        per_pass=per_pass,
        once=once,
        update=update,
        shards_gradients=policy.shard_gradients,
        shares_memory=policy.shared_memory,
        prefetches=policy.reshards_weights and policy.prefetch > 0,
        updates_on_host=policy.update_tier == "host",
        inside_a_host=plan.ranks * config.tensor_parallel.size <= (sizing.ranks_per_host or 0) < sizing.ranks,
        freed_gradients=plan.freed_gradient_bytes(),
    )
