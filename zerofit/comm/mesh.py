"""The ranks as a mesh of (replicate, shard, tensor), with a transport along each dimension.

The order of collectives is still the whole world's: the sequencer serves all groups at once.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zerofit.comm.link import GroupLink, Link
from zerofit.comm.transports.base import PairwiseTransport, Transport
from zerofit.config.parallel import MeshShape

NewGroup = Callable[[list[int]], Any]


class Mesh:
    def __init__(self, shape: MeshShape, everyone: Transport, device: torch.device, new_group: NewGroup) -> None:
        """Call it on every rank."""
        self.shape, self.everyone = shape, everyone
        self.place = shape.place_of(everyone.link.rank)
        self._ranks = torch.arange(everyone.link.size, device="cpu").view(shape)
        self._groups: dict[str, Any] = {}
        self.is_flat = shape.shard == everyone.link.size
        self.replicas, self.shards, self.tensor = (self._open(dimension, device, new_group) for dimension in range(3))
        self.device_mesh = None if self.is_flat else self._device_mesh(device)
        """Of the dimensions that have more than one rank."""

    def _open(self, dimension: int, device: torch.device, new_group: NewGroup) -> Transport:
        link: Link = self.everyone.link  # type: ignore[assignment]
        name, size = MeshShape._fields[dimension], self.shape[dimension]
        if name == "shard" and self.is_flat:
            return self.everyone
        if size == 1:
            return PairwiseTransport(GroupLink(link, [link.rank], None))
        members = self._ranks.movedim(dimension, -1).reshape(-1, size).tolist()
        mine = next(index for index, ranks in enumerate(members) if link.rank in ranks)
        # As in the world's own transport, gathers must not queue behind reductions on a GPU.
        count = 2 if name == "shard" and device.type == "cuda" else 1
        groups = [[new_group(ranks) for ranks in members][mine] for _ in range(count)]
        self._groups[name] = groups[0]
        return type(self.everyone)(GroupLink(link, members[mine], groups[0]), groups[0], groups[-1])

    def _device_mesh(self, device: torch.device) -> DeviceMesh:
        groups, ranks = list(self._groups.values()), self._ranks.squeeze().int()
        return DeviceMesh.from_group(
            groups if len(groups) > 1 else groups[0], device.type, ranks, mesh_dim_names=tuple(self._groups)
        )

    def is_original(self, *, split: bool) -> bool:
        """Whether no lower rank has the same shard of a tensor."""
        return not self.place.replicate and (split or not self.place.tensor)

    def broadcast(self, tensor: Tensor, source: int, activity: str, *, split: bool) -> None:
        """A `split` tensor comes from the rank in the source's tensor-parallel group that has the same part."""
        if not split:
            return self.everyone.broadcast(tensor, source, activity)
        place = self.shape.place_of(source)
        if self.place.shard == place.shard:
            self.replicas.broadcast(tensor, place.replicate, activity)
        self.shards.broadcast(tensor, place.shard, activity)
