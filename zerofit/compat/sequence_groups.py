"""The groups of sequence parallelism, for a script's own collectives. This module is also the `mpu`."""

from typing import Any

import torch.distributed as dist

from zerofit.config.mesh import BATCH_AXES, SEQUENCE_AXES, Axes, shape_of_mesh
from zerofit.errors import ZerofitError

_groups: dict[Axes, Any] = {}
_made_for: list[tuple[Any, int, int]] = []
splits_in_eval = True


def initialize_sequence_parallel(sequence_parallel_size: int, tensor_parallel_size: int = 1) -> None:
    """Call it on every rank."""
    wanted = dist.group.WORLD, sequence_parallel_size, tensor_parallel_size
    if wanted not in _made_for:
        shape = shape_of_mesh(dist.get_world_size(), tensor_parallel_size, None, None, sequence_parallel_size).by_batch
        for axes in (SEQUENCE_AXES, SEQUENCE_AXES | BATCH_AXES):
            _groups[axes] = dist.new_subgroups_by_enumeration(shape.groups(axes))[0]
        _made_for[:] = [wanted]


def _is_initialized() -> bool:
    return any(world is dist.group.WORLD for world, *_ in _made_for)


def _group(axes: Axes) -> Any:
    if not _is_initialized():
        raise ZerofitError(
            "There is no sequence-parallel group yet. Call UlyssesSPAttentionHF.register_with_transformers, or "
            "deepspeed.initialize with a sequence_parallel_size."
        )
    return _groups[axes]


def get_sequence_parallel_group() -> Any:
    return _group(SEQUENCE_AXES)


def get_sequence_parallel_world_size() -> int:
    return dist.get_world_size(_groups[SEQUENCE_AXES]) if _is_initialized() else 1


def get_sequence_parallel_rank() -> int:
    return dist.get_rank(_groups[SEQUENCE_AXES]) if _is_initialized() else 0


def get_sequence_data_parallel_group() -> Any:
    return _group(SEQUENCE_AXES | BATCH_AXES)


def get_sequence_data_parallel_world_size() -> int:
    return dist.get_world_size(get_sequence_data_parallel_group())


def get_sequence_data_parallel_rank() -> int:
    return dist.get_rank(get_sequence_data_parallel_group())
