"""This rank's groups in a mesh, each with its transport."""

from collections.abc import Collection

from torch import Tensor

from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World
from zerofit.config.mesh import BATCH_AXES, EXPERT_AXES, PIPELINE_AXES, SEQUENCE_AXES, TENSOR_AXES, Axes, MeshShape

Stages = tuple[int, ...]
"""Of a pipeline, in order. Without one there is only the stage 0."""


class Mesh:
    """Opens every group that one engine needs. Make it on all ranks; after that it only looks groups up."""

    def __init__(
        self, world: World, shape: MeshShape, shard_groups: Collection[Axes], ties: Collection[Stages] = ()
    ) -> None:
        """`shard_groups` has the axes over which each of the engine's units is sharded, and `ties` the stages that
        have a weight in common."""
        self.shape, self.rank, self.everyone = shape, world.rank, world.transport
        self._groups: dict[Axes, Transport] = {}
        replica_groups = [shape.data_axes - axes - EXPERT_AXES for axes in shard_groups]
        single_axes = [frozenset({axis}) for axis in shape.sizes]
        # A list and not a set, since all ranks must open the groups in one order.
        for axes in [*shard_groups, *replica_groups, *single_axes]:
            if self._wide(axes) not in self._groups:
                self._groups[self._wide(axes)] = world.group(shape.groups(axes), shards=axes in shard_groups)
        self.tensor = self.group(TENSOR_AXES)
        self.sequence = world.group(shape.by_batch.groups(SEQUENCE_AXES), apart=True)
        world.connect_pairs(self.sequence)
        self.expert = world.group(shape.groups(EXPERT_AXES), apart=True)
        world.connect_pairs(self.expert)
        self.stage, self.pipeline = self.index(PIPELINE_AXES), self.group(PIPELINE_AXES)
        world.connect_pairs(self.pipeline)
        self._tied = {
            (axes, stages): world.group(self._across(axes, stages))
            for stages in ties
            for axes in dict.fromkeys([frozenset(), *map(self._wide, replica_groups)])
        }
        self.batch_index = shape.by_batch.index(self.rank, BATCH_AXES)

        # Ranks that no unit's group connects never wait for each other inside a pass.
        connecting = TENSOR_AXES.union(*shard_groups)
        self.ordering_group = tuple(shape.group_of(self.rank, connecting))
        """The ranks that must agree on the order of this engine's gathers and reductions."""

    def _wide(self, axes: Axes) -> Axes:
        """An axis of one rank makes no other group."""
        return frozenset(axis for axis in axes if self.shape.size([axis]) > 1)

    def _across(self, axes: Axes, stages: Stages) -> list[list[int]]:
        """The groups along these axes, joined over these stages. Any other rank is alone."""
        size = self.shape.per_stage
        of_first = [ranks for ranks in self.shape.groups(axes) if ranks[0] < size]
        joined = [[stage * size + rank for stage in stages for rank in ranks] for ranks in of_first]
        return joined + [[rank] for rank in range(size * self.shape.pipeline) if rank // size not in stages]

    def group(self, axes: Axes) -> Transport:
        return self._groups[self._wide(axes)]

    def index(self, axes: Axes) -> int:
        return self.shape.index(self.rank, axes)

    def first_of(self, stage: int) -> int:
        return stage * self.shape.per_stage

    def replicas(self, axes: Axes, stages: Stages = (0,)) -> Transport:
        """The ranks that make other parts of the gradient, and hold the same of a tensor that is spread along these
        axes in each of these stages."""
        others = self.shape.data_axes - axes
        return self._tied[self._wide(others), stages] if len(stages) > 1 else self.group(others)

    def is_original(self, axes: Axes) -> bool:
        """Whether no lower rank of this stage has the same of a tensor that is spread along these axes."""
        return self.index(self.shape.axes - axes - PIPELINE_AXES) == 0

    def broadcast(self, tensor: Tensor, source: int, activity: str, split_axes: Axes, stages: Stages) -> None:
        """For the ranks of these stages. A tensor that is split comes from the rank in the source's group that has
        the same part."""
        if not split_axes and self.shape.pipeline == 1:
            self.everyone.broadcast(tensor, source, activity)
            return
        # One axis at a time. Only ranks that are level with the source along the remaining axes have the values yet.
        remaining = self.shape.axes - split_axes
        for axis in sorted(remaining - PIPELINE_AXES):
            along = frozenset({axis})
            remaining -= along
            if self.index(remaining) == self.shape.index(source, remaining):
                self.group(along).broadcast(tensor, self.shape.index(source, along), activity)
        if len(stages) > 1:
            first = stages.index(self.shape.index(source, PIPELINE_AXES))
            self._tied[frozenset(), stages].broadcast(tensor, first, activity)
