"""The moves of activations inside a tensor-parallel group, each with the move of its gradient."""

import itertools
import weakref
from collections.abc import Callable
from enum import Enum
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.parallel import randomness
from zerofit.parallel.pipeline.absent import Absent


class Placement(Enum):
    REPLICATED = "each rank has all of it"
    SHARDED = "each rank has a chunk"
    PARTIAL = "the ranks' tensors add up to it"
    PARTIAL_MAX = "it is the largest of the ranks' tensors"


class Redistribution(NamedTuple):
    forward: tuple[Placement, Placement]
    backward: tuple[Placement, Placement]


ENTER = Redistribution((Placement.REPLICATED, Placement.REPLICATED), (Placement.PARTIAL, Placement.REPLICATED))
ADD_UP = Redistribution((Placement.PARTIAL, Placement.REPLICATED), (Placement.REPLICATED, Placement.REPLICATED))
CUT = Redistribution((Placement.REPLICATED, Placement.SHARDED), (Placement.SHARDED, Placement.REPLICATED))
JOIN = Redistribution((Placement.SHARDED, Placement.REPLICATED), (Placement.REPLICATED, Placement.SHARDED))
JOIN_AND_ENTER = Redistribution((Placement.SHARDED, Placement.REPLICATED), (Placement.PARTIAL, Placement.SHARDED))
ADD_UP_AND_CUT = Redistribution((Placement.PARTIAL, Placement.SHARDED), (Placement.SHARDED, Placement.REPLICATED))


class Axis(NamedTuple):
    """Along which a tensor is cut, with its full length."""

    dim: int
    length: int

    def shape_of(self, tensor: Tensor) -> torch.Size:
        shape = list(tensor.shape)
        shape[self.dim] = self.length
        return torch.Size(shape)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, tensor: Tensor, group: Any, redistribution: Redistribution, axis: Axis | None, known: Any
    ) -> Tensor:
        context.back = group, Redistribution(redistribution.backward, redistribution.forward), axis, None
        if redistribution.forward[0] is redistribution.forward[1]:
            return tensor.view_as(tensor)
        moved: Tensor = known[0] if known else group.redistribute(tensor, *redistribution.forward, axis)
        return moved.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        return _Move.apply(gradient, *context.back), None, None, None, None


def outside_graphs(function: Callable[..., Any]) -> Any:
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


_groups: "weakref.WeakValueDictionary[int, TensorGroup]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


@torch.library.custom_op("zerofit::redistribute", mutates_args=())
def _redistribute(local: Tensor, group: int, source: str, target: str, dim: int, length: int, kept: int) -> Tensor:
    """`TensorGroup.redistribute` as one node of a compiled graph, so a lost rank is still named. The result has
    `kept` of the `length` values along `dim`."""
    moved = _groups[group].redistribute(local, Placement[source], Placement[target], Axis(dim, length))
    is_as_promised = moved.is_contiguous() and not moved.storage_offset() and source != "REPLICATED"
    return moved if is_as_promised else moved.clone(memory_format=torch.contiguous_format)


@_redistribute.register_fake
def _(local: Tensor, group: int, source: str, target: str, dim: int, length: int, kept: int) -> Tensor:
    return local.new_empty(Axis(dim, kept).shape_of(local))


# Ranks with chunks of different lengths compile different graphs, and must still start these in one order.
torch_internals.keep_in_order(_redistribute)


class TensorGroup:
    _of_mesh: ClassVar["weakref.WeakValueDictionary[DeviceMesh, TensorGroup]"] = weakref.WeakValueDictionary()

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._link, self.device = mesh.tensor.link, device
        self.size, self.index = self._link.size, self._link.rank
        self._mesh = DeviceMesh.from_group(mesh.tensor.process_group, device.type, mesh_dim_names=("tensor",))
        self._number = next(_numbers)
        self._of_mesh[self._mesh] = _groups[self._number] = self

    @classmethod
    def of(cls, tensor: Any) -> "TensorGroup | None":
        """That of a tensor from `wrap`. DTensor's caches may have given it an equal mesh of an earlier engine."""
        return cls._of_mesh.get(getattr(tensor, "device_mesh", None) or cls)  # type: ignore[arg-type]

    def move(
        self, tensor: Tensor, redistribution: Redistribution, axis: Axis | None = None, known: Tensor | None = None
    ) -> Tensor:
        """`known` is the result, if another redistribution has brought it already."""
        in_a_list = None if known is None else [known]  # so that autograd does not take it for an input
        moved: Tensor = _Move.apply(tensor, self, redistribution, axis, in_a_list)
        return moved

    def _as_dtensor(self, local: Tensor, placement: Placement, axis: Axis | None) -> Any:
        shape = axis.shape_of(local) if axis else local.shape
        strides = torch.empty(shape, device="meta").stride()
        return torch_internals.dtensors().DTensor.from_local(
            local.contiguous(), self._mesh, [self._placement(placement, local, axis)], shape=shape, stride=strides
        )

    def _placement(self, placement: Placement, local: Tensor, axis: Axis | None) -> Any:
        dtensors = torch_internals.dtensors()
        if placement is Placement.SHARDED and axis:
            return dtensors.Shard(axis.dim % local.dim())
        if placement is Placement.REPLICATED:
            return dtensors.Replicate()
        return dtensors.Partial("sum" if placement is Placement.PARTIAL else "max")

    def redistribute(self, local: Tensor, source: Placement, target: Placement, axis: Axis | None = None) -> Tensor:
        if torch.compiler.is_compiling():
            dim, length = axis or (0, local.shape[0])
            kept = self._chunk_length(length) if target is Placement.SHARDED else length
            in_graph: Tensor = _redistribute(local, self._number, source.name, target.name, dim, length, kept)
            return in_graph
        if isinstance(local, Absent):  # on its way to an earlier pipeline stage's block
            return Absent.of(axis.shape_of(local) if axis else local.shape, local.dtype, local.device, local.origin)
        with self._link.blaming(None, "moving activations in its tensor-parallel group"), torch.no_grad():
            spread = self._as_dtensor(local.detach(), source, axis)  # torch 2.11 cannot detach a DTensor in place
            result: Tensor = spread.redistribute(placements=[self._placement(target, local, axis)]).to_local()
            return result

    def _chunk_length(self, length: int) -> int:
        """This rank's, as `torch.chunk` cuts."""
        longest = (length + self.size - 1) // self.size
        return max(0, min(longest, length - self.index * longest))

    def wrap(self, chunk: Tensor, axis: Axis) -> Tensor:
        """For a chunk that other code gets to see: a DTensor has the full shape, and cannot be mistaken for it."""
        wrapped: Tensor = self._as_dtensor(chunk, Placement.SHARDED, axis)
        return wrapped

    def unwrap(self, tensor: Any, dim: int) -> tuple[Tensor, Axis] | None:
        """None for a plain tensor."""
        if not isinstance(tensor, torch_internals.dtensors().DTensor):
            return None
        axis = Axis(dim, tensor.shape[dim])
        return tensor.redistribute(placements=[self._placement(Placement.SHARDED, tensor, axis)]).to_local(), axis

    def enter_own_randomness(self) -> None:
        outside_graphs(randomness.enter_own)(self.index, self.device)

    def leave_own_randomness(self) -> None:
        outside_graphs(randomness.leave_own)(self.index, self.device)
