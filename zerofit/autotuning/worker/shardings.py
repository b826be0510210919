"""The meshes and the shardings that are worth a look, for one model on the ranks that are there."""

import itertools
from collections.abc import Iterator

from zerofit.autotuning.candidates import MeshSizes, Sharding
from zerofit.autotuning.choices import Choices
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.config.zero import lowest_stage

_INSIDE_A_STAGE = ("tensor_size", "sequence_size", "expert_size")
_MOST_IN_A_GROUP = 8


def _divisors(number: int, most: int) -> list[int]:
    return [size for size in range(1, min(number, most) + 1) if not number % size]


def meshes_of(choices: Choices, ranks: int, per_host: int | None) -> Iterator[MeshSizes]:
    """The tuner changes one axis at a time, and beside that tries a pipeline stage on each host."""
    hosts, near = ranks // (per_host or ranks), _divisors(per_host or 1, _MOST_IN_A_GROUP)
    usual = near, near, _divisors(ranks, ranks)
    inside = [choices.of(axis, sizes) for axis, sizes in zip(_INSIDE_A_STAGE, usual, strict=True)]
    stages = {1, *choices.of("pipeline_stages", [*_divisors(ranks, _MOST_IN_A_GROUP), hosts])}  # a profile needs 1
    for mesh in itertools.starmap(MeshSizes, itertools.product(*inside, sorted(stages))):
        changed = choices.new_axes(mesh)
        if len(changed) - ("pipeline_stages" in changed and mesh.pipeline_stages in (1, hosts)) <= 1:
            yield mesh


def _shard_sizes(choices: Choices, blueprint: Blueprint) -> list[int | None]:
    """All ranks; and on several hosts, one host and its doublings."""
    shape = blueprint.plan.mesh
    per_host = (blueprint.sizing.ranks_per_host or 0) // shape.tensor
    sizes = choices.of("shard_size", (per_host << power for power in range(20)))
    return [None, *filter(shape.allows_smaller_shard, filter(None, sizes))]


def shardings_of(choices: Choices, blueprint: Blueprint, mesh: MeshSizes, *, streams: bool) -> Iterator[Sharding]:
    """The simpler ones first. `streams` says whether the optimizer's state can lie on a disk."""
    sizing, blocks = blueprint.sizing, len(blueprint.plan.blocks)
    is_another_mesh = bool(choices.new_axes(mesh))
    devices = ["none", *["cpu"] * sizing.has_host_tier, *["nvme"] * (not is_another_mesh)]
    for size, optimizer, weights, shared, stage in itertools.product(
        _shard_sizes(choices, blueprint),
        choices.of("offload_optimizer", devices),
        choices.of("offload_param", devices),
        choices.of("shared_memory", (True, False) if sizing.can_share else ()),
        choices.of("stage", range(4)),
    ):
        if stage < lowest_stage(optimizer, weights) or (optimizer == "nvme" and not streams):
            continue
        prefetches = choices.of("prefetch_units", (1,) if is_another_mesh else (1, 0, 2))
        kept = choices.of("unsharded_units", (blocks * quarters // 4 for quarters in range(5)))
        pairs = list(itertools.product(prefetches, kept))
        for prefetch, unsharded in pairs if stage == 3 else pairs[:1]:  # below that, neither does anything
            if prefetch == prefetches[0] or not (
                unsharded and choices.is_the_tuners_idea("unsharded_units", unsharded)
            ):
                yield Sharding(stage, optimizer, weights, prefetch, shared, size, unsharded, mesh)
