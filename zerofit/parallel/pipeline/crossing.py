"""A block's output, of any nesting, as a pickle without its tensors. Those of a block before a cut travel beside it."""

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from zerofit.parallel.group import Axis, TensorGroup
from zerofit.parallel.lazy import in_full
from zerofit.parallel.pipeline.absent import Absent, Origin

_SEQUENCE = 1


class _Slot(NamedTuple):
    """Stands for a tensor in a pickle."""

    shape: torch.Size
    dtype: torch.dtype
    requires_grad: bool
    number: int | None = None
    """Among the tensors that travel."""
    axis: Axis | None = None
    """Along which a tensor-parallel group has split it."""


class _Pickler(pickle.Pickler):
    slot_for: Callable[[Tensor], _Slot | None]

    def persistent_id(self, each: Any) -> Any:
        return self.slot_for(each) if isinstance(each, Tensor) else None


class _Unpickler(pickle.Unpickler):
    tensor_for: Callable[[_Slot], Tensor]

    def persistent_load(self, slot: Any) -> Any:
        return self.tensor_for(slot)


def _dump(value: Any, slot_for: Callable[[Tensor], _Slot | None]) -> bytes:
    pickler = _Pickler(file := io.BytesIO())
    pickler.slot_for = slot_for
    pickler.dump(value)
    return file.getvalue()


def _load(data: bytes, tensor_for: Callable[[_Slot], Tensor]) -> Any:
    unpickler = _Unpickler(io.BytesIO(data))
    unpickler.tensor_for = tensor_for
    return unpickler.load()


def outline_of(value: Any) -> bytes:
    return _dump(value, lambda tensor: _Slot(tensor.shape, tensor.dtype, False))


def absent_from(data: bytes, device: torch.device, origin: Origin) -> Any:
    return _load(data, lambda slot: Absent.of(slot.shape, slot.dtype, device, origin))


class Outgoing:
    """What one pass sends across the cut after its stage, and where the gradients for that go in."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.tensors: list[Tensor] = []
        self._edges: list[GradientEdge | None] = []
        """They keep the graph, and not the tensors' memory."""

    def pack(self, value: Any) -> bytes:
        slots: dict[Tensor, _Slot] = {}

        def slot_for(tensor: Tensor) -> _Slot | None:
            if tensor.device.type != self._device.type and not tensor.requires_grad:
                return None  # a counter on the host, say, which the pickle takes
            if tensor not in slots:
                slots[tensor] = self._add(tensor)
            return slots[tensor]

        return _dump(value, slot_for)

    def _add(self, tensor: Tensor) -> _Slot:
        if isinstance(values := in_full(tensor), Absent):
            raise values.origin.refusal("a block's output")
        group = TensorGroup.of(values)
        values, axis = (group and group.unwrap(values, _SEQUENCE)) or (values, None)
        # A copy, since the model may change it in place before it comes to the next block.
        copy = values.to(self._device, copy=True, memory_format=torch.contiguous_format)
        self.tensors.append(copy.detach())
        self._edges.append(get_gradient_edge(copy) if copy.requires_grad else None)
        return _Slot(tensor.shape, tensor.dtype, copy.requires_grad, len(self.tensors) - 1, axis)

    def backward(self, gradients: Sequence[Tensor | None]) -> None:
        pairs = zip(self._edges, gradients, strict=True)
        roots, self._edges = [(edge, gradient) for edge, gradient in pairs if edge and gradient is not None], []
        if roots:
            torch.autograd.backward([edge for edge, _ in roots], [gradient for _, gradient in roots])


@dataclass
class _Port:
    values: Tensor | None
    gradient: Tensor | None = None


class _Arrival(torch.autograd.Function):
    """Not a leaf, which a block could not change in place."""

    @staticmethod
    def forward(context: Any, _anchor: Tensor, port: _Port) -> Any:
        context.port, values, port.values = port, port.values, None
        return values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None]:
        context.port.gradient = gradient
        return None, None


class Incoming:
    """What one pass has received across the cut before its stage, and the gradients that go back."""

    def __init__(self, tensors: Sequence[Tensor | None], tensor_group: TensorGroup | None) -> None:
        self._ports, self._tensor_group = [_Port(tensor) for tensor in tensors], tensor_group

    def unpack(self, data: bytes) -> Any:
        made: dict[int, Tensor] = {}

        def tensor_for(slot: _Slot) -> Tensor:
            assert slot.number is not None
            if slot.number not in made:
                anchor = torch.empty(0, device="cpu", requires_grad=slot.requires_grad)
                values = _Arrival.apply(anchor, self._ports[slot.number])
                made[slot.number] = (
                    self._tensor_group.wrap(values, slot.axis) if self._tensor_group and slot.axis else values
                )
            return made[slot.number]

        return _load(data, tensor_for)

    def take_gradients(self) -> list[Tensor | None]:
        gradients = [port.gradient for port in self._ports]
        for port in self._ports:
            port.gradient = None
        return gradients
