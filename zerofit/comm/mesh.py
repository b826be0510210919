"""This rank's groups in a mesh, each with its transport."""

from collections.abc import Collection

from torch import Tensor

from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World
from zerofit.config.mesh import BATCH_AXES, EXPERT_AXES, SEQUENCE_AXES, TENSOR_AXES, Axes, MeshShape


class Mesh:
    """Opens every group that one engine needs. Make it on all ranks; after that it only looks groups up."""

    def __init__(self, world: World, shape: MeshShape, shard_groups: Collection[Axes]) -> None:
        """`shard_groups` has the axes over which each of the engine's units is sharded."""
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
        self.batch_index = shape.by_batch.index(self.rank, BATCH_AXES)

        # Ranks that no unit's group connects never wait for each other inside a pass.
        connecting = TENSOR_AXES.union(*shard_groups)
        self.ordering_group = tuple(shape.group_of(self.rank, connecting))
        """The ranks that must agree on the order of this engine's gathers and reductions."""

    def _wide(self, axes: Axes) -> Axes:
        """An axis of one rank makes no other group."""
        return frozenset(axis for axis in axes if self.shape.size([axis]) > 1)

    def group(self, axes: Axes) -> Transport:
        return self._groups[self._wide(axes)]

    def index(self, axes: Axes) -> int:
        return self.shape.index(self.rank, axes)

    def replicas(self, axes: Axes) -> Transport:
        """The ranks that get other batches, and hold the same of a tensor that is spread along these axes."""
        return self.group(self.shape.data_axes - axes)

    def is_original(self, axes: Axes) -> bool:
        """Whether no lower rank has the same of a tensor that is spread along these axes."""
        return self.index(self.shape.axes - axes) == 0

    def broadcast(self, tensor: Tensor, source: int, activity: str, split_axes: Axes) -> None:
        """A tensor that is split comes from the rank in the source's group that has the same part."""
        if not split_axes:
            self.everyone.broadcast(tensor, source, activity)
            return
        # One axis at a time. Only ranks that are level with the source along the remaining axes have the values yet.
        remaining = self.shape.axes - split_axes
        for axis in sorted(remaining):
            along = frozenset({axis})
            remaining -= along
            if self.index(remaining) == self.shape.index(source, remaining):
                self.group(along).broadcast(tensor, self.shape.index(source, along), activity)
