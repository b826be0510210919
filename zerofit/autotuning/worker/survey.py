"""Asks the engine's own plan what each sharding would hold and move, before anything is allocated."""

from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from zerofit.autotuning.candidates import all_shardings, candidate_in, with_sharding
from zerofit.autotuning.findings import Footprint, Survey, TrialSpec
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.comm.transports.shared_memory import map_together
from zerofit.comm.world import START_UP, World
from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.engine.build.capacity import Capacity, free_disk_bytes
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.blockwise import is_of_torchao
from zerofit.optim.kinds import state_bytes, steps_in_parts
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.plan.traffic import traffic_of

# Of what is free, the share that the default limit takes.
_USABLE = {"cpu": 0.9, "cuda": 0.98}


class _Memory(NamedTuple):
    """One rank's figures for the fields of a `Survey` with these names."""

    default_limit: int
    host_room: int
    disk_room: int
    startup_peak: int
    without_model: int


def _seen_of_others(plan: Plan) -> int:
    """RSS counts all shared memory that a rank touches, and its own weights twice since it maps them twice."""
    policy = plan.policy
    if not policy.shared_memory:
        return 0
    weights, buffers = plan.shared_bytes()
    return sum(weights) + sum(buffers) * (plan.ranks - 1) // plan.ranks * (1 if policy.shard_optimizer else 2)


def footprint_of(parts: list[tuple[Sizing, Plan]], config: Config) -> Footprint:
    """Of all engines in a process. The first is the one that trains."""
    tiers: Counter[str] = Counter()
    plans = [(sizing, sizing.replan(plan, config)) for sizing, plan in parts]
    for sizing, plan in plans:
        tiers["device"] += _seen_of_others(plan)
        for (_, tier), count in sizing.bytes_of(plan).items():
            tiers[tier] += count
    sizing, plan = plans[0]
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


def swap_folder_for(base: Config, spec: TrialSpec) -> str:
    zero = base.zero_optimization
    return spec.swap_folder or zero.offload_optimizer.nvme_path or zero.offload_param.nvme_path or str(Path.cwd())


def _shard_sizes(base: Config, spec: TrialSpec, sizing: Sizing) -> list[int | None]:
    """All ranks; on several hosts, one host and its doublings; and those that were asked for."""
    shape, per_host = sizing.mesh_shape(base), (sizing.ranks_per_host or 0) // base.tensor_parallel.size
    sizes = [
        *(per_host << power for power in range(20)),
        shape.shard,
        *spec.shard_sizes,
        *(base.autotuning.candidates.shard_size or ()),
    ]
    return [None, *filter(shape.allows_smaller_shard, sizes)]


def survey(
    base: Config,
    config: Config,
    spec: TrialSpec,
    parts: list[tuple[Sizing, Plan]],
    capacity: Capacity,
    world: World,
    gauge: Gauge,
) -> Survey:
    """Call it on every rank. `config` is what this trial runs."""
    can_share = parts[0][0].can_share and map_together(world, 1) is not None
    parts = [(replace(sizing, can_share=can_share), plan) for sizing, plan in parts]
    sizing, plan = parts[0]
    folder, kind = swap_folder_for(base, spec), world.device.type
    prefetches = 1, 0, 2, base.zero_optimization.prefetch_units, *(base.autotuning.candidates.prefetch_units or ())
    streams = all(steps_in_parts(each) and not is_of_torchao(each) for each in sizing.reaches)
    # A search keeps only the base's survey, and a profile reads its own. Other trials need no footprints.
    is_read = spec.profile or not spec.candidate
    shardings = all_shardings((*prefetches, *spec.prefetches), _shard_sizes(base, spec, sizing)) if is_read else ()
    footprints = [
        (sharding, footprint_of(parts, validate(with_sharding(base, sharding, folder), base.source)))
        for sharding in shardings
        if streams or sharding.offload_optimizer != "nvme"
    ]
    own = sum(p.nbytes for p in sizing.model.parameters() if p.device.type == kind and p.layout is torch.strided)
    largest = max(
        (flat.layout.size * plan.policy.master_dtype(flat.dtype).itemsize for flat in plan.flats()), default=0
    )
    # Weights that are mapped from a file may not be resident yet.
    without_model, disk = max(gauge.used() - own, 0), free_disk_bytes(Path(folder).expanduser())
    mine = _Memory(
        default_limit=int(without_model + _USABLE[kind] * (capacity.device or capacity.host)),
        host_room=capacity.host,
        disk_room=(disk or 0) // capacity.neighbours,
        # A unit is copied, and its shard copied again, before the original goes.
        startup_peak=max(gauge.peak(), gauge.used() + largest + largest // plan.ranks),
        without_model=without_model,
    )
    ranks = world.control.all_gather(START_UP, mine).values()
    return Survey(
        settings=settings_of(base),
        source=base.source,
        candidate=candidate_in(config, world.size, sizing.ranks_per_host),
        device=kind,
        ranks=sizing.mesh_shape(config).batches,
        blocks=len(plan.units) - 1,
        swap_folder=folder,
        footprints=footprints,
        default_limit=min(each.default_limit for each in ranks),
        host_room=min(each.host_room for each in ranks),
        disk_room=min(each.disk_room for each in ranks),
        startup_peak=max(each.startup_peak for each in ranks),
        without_model=max(each.without_model for each in ranks),
    )
