"""The ranks of a job as a grid with named axes. Pure arithmetic."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

from zerofit.errors import ConfigError

Axes = frozenset[str]
"""They name a group: the ranks that differ only along these axes."""

SHARD_AXES: Axes = frozenset({"shard", "expert"})
"""A unit is sharded over these, unless it names others."""
EXPERT_AXES: Axes = frozenset({"expert"})
"""Along these, ranks have different experts. So a unit's experts are sharded over its other axes only."""
TENSOR_AXES: Axes = frozenset({"tensor"})
PIPELINE_AXES: Axes = frozenset({"pipeline"})
"""Along these two, ranks get the same batch. Along all others they get different ones, and gradients are averaged."""
BATCH_AXES: Axes = frozenset({"batch"})
SEQUENCE_AXES: Axes = frozenset({"sequence"})
"""These two are axes of `MeshShape.by_batch`."""


class MeshShape:
    """The last axis varies fastest. In `MeshShape(replicate=2, shard=3, tensor=1)`:

                     shard 0   shard 1   shard 2
        replicate 0     0         1         2
        replicate 1     3         4         5

    The groups along "shard" are the rows, and rank 4 has the index 1 in its own.

    To ZeRO, the ranks that split a sequence are data-parallel: each has the gradient of some tokens, and a shard. So
    "sequence" is an axis of another view of the same ranks, `by_batch`, and does not bound the size of "shard".
    """

    def __init__(self, sequence_size: int = 1, /, **sizes: int) -> None:
        self.sizes, self.sequence_size = sizes, sequence_size
        self.axes: Axes = frozenset(sizes)
        self.data_axes = self.axes - TENSOR_AXES - PIPELINE_AXES

    def size(self, axes: Iterable[str]) -> int:
        """The ranks in each group along these axes. One that the mesh lacks has the size 1."""
        return math.prod(self.sizes.get(axis, 1) for axis in axes)

    def index(self, rank: int, axes: Axes) -> int:
        """Where the rank stands in its group along these axes."""
        index, stride = 0, 1
        for axis, size in reversed(self.sizes.items()):
            rank, coordinate = divmod(rank, size)
            if axis in axes:
                index += coordinate * stride
                stride *= size
        return index

    def groups(self, axes: Axes) -> list[list[int]]:
        groups = defaultdict(list)
        for rank in range(self.size(self.axes)):
            groups[self.index(rank, self.axes - axes)].append(rank)
        return list(groups.values())

    def group_of(self, rank: int, axes: Axes) -> list[int]:
        return next(ranks for ranks in self.groups(axes) if rank in ranks)

    def allows_smaller_shard(self, size: int) -> bool:
        """Whether the same ranks can shard in several groups of this size."""
        return 0 < size < self.data_parallel and not self.data_parallel % size and not size % self.expert

    @functools.cached_property
    def shard(self) -> int:
        return self.size(SHARD_AXES)

    @functools.cached_property
    def tensor(self) -> int:
        return self.size(TENSOR_AXES)

    @functools.cached_property
    def expert(self) -> int:
        return self.size(EXPERT_AXES)

    @functools.cached_property
    def pipeline(self) -> int:
        return self.size(PIPELINE_AXES)

    @functools.cached_property
    def per_stage(self) -> int:
        """The ranks of one pipeline stage. They are consecutive."""
        return self.size(self.axes - PIPELINE_AXES)

    @functools.cached_property
    def data_parallel(self) -> int:
        return self.size(self.data_axes)

    @functools.cached_property
    def batches(self) -> int:
        """How many different ones the ranks get at a time."""
        return self.data_parallel // self.sequence_size

    @functools.cached_property
    def by_batch(self) -> "MeshShape":
        return MeshShape(pipeline=self.pipeline, batch=self.batches, sequence=self.sequence_size, tensor=self.tensor)


def divisors(number: int) -> str:
    """For an error that lists the sizes that would do."""
    return ", ".join(str(size) for size in range(1, number + 1) if not number % size)


def data_parallel_size(ranks: int, tensor: int, sequence: int = 1, pipeline: int = 1) -> int:
    """How many different batches the ranks get."""
    if ranks % pipeline:
        raise ConfigError(
            f"pipeline.stages ({pipeline}) does not divide the {ranks} ranks. Use one of {divisors(ranks)}, or a "
            f"multiple of {pipeline} ranks."
        )
    ranks, where = ranks // pipeline, " of a pipeline stage" * (pipeline > 1)
    if ranks % tensor:
        raise ConfigError(
            f"tensor_parallel.size ({tensor}) does not divide the {ranks} ranks{where}. Use a size that does, or a "
            f"multiple of {tensor * pipeline} ranks."
        )
    if ranks // tensor % sequence:
        what = (f"{ranks} ranks" if tensor == 1 else f"{ranks // tensor} tensor-parallel groups") + where
        raise ConfigError(
            f"sequence_parallel_size ({sequence}) does not divide the {what}. Use one of {divisors(ranks // tensor)}."
        )
    return ranks // tensor // sequence


def shape_of_mesh(
    ranks: int,
    tensor: int,
    shard_size: int | str | None,
    ranks_per_host: int | None,
    sequence: int = 1,
    expert: int = 1,
    pipeline: int = 1,
) -> MeshShape:
    """Neighbouring ranks share a host, so the axes with the most traffic come last."""
    data_parallel = data_parallel_size(ranks, tensor, sequence, pipeline) * sequence
    if isinstance(shard_size, str):
        if not ranks_per_host or ranks_per_host % tensor:
            multiple = f", and a multiple of tensor_parallel.size ({tensor})" if tensor > 1 else ""
            raise ConfigError(
                f'A shard_size of "node" needs the same number of ranks on each host{multiple}. '
                "Write a number in its place."
            )
        shard = min(ranks_per_host // tensor, data_parallel)  # several stages may share a host
    else:
        shard = shard_size or data_parallel
    if data_parallel % shard:
        raise ConfigError(
            f"zero_optimization.shard_size ({shard}) does not divide the {data_parallel} data-parallel ranks. "
            f"Use one of {divisors(data_parallel)}."
        )
    if shard % expert:
        ranks_named = f"the {shard} ranks" + (" of zero_optimization.shard_size" if shard < data_parallel else "")
        raise ConfigError(
            f"expert_parallel.size ({expert}) does not divide {ranks_named}. Use one of {divisors(shard)}."
        )
    sizes = {"replicate": data_parallel // shard, "shard": shard // expert, "expert": expert, "tensor": tensor}
    return MeshShape(sequence, pipeline=pipeline, **sizes)
