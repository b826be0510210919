"""What every rank keeps in full and zerofit leaves alone: buffers, frozen weights of unknown kinds, and the
look-up tables of packed ones."""

from collections.abc import Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.transports.base import Transport
from zerofit.device import dense, write_back
from zerofit.low_precision import bitsandbytes, packed

_MOST_DIMENSIONS = 16


def replicate(
    model: nn.Module,
    parameters: Collection[Tensor],
    packed_weights: Iterable[Tensor],
    transport: Transport,
    device: torch.device,
) -> None:
    """Move them to the device, and give them rank 0's values."""
    for parameter in parameters:
        if parameter.device != device:
            parameter.data = parameter.to(device).data
    moved = {buffer: buffer.to(device) for buffer in model.buffers()}
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            setattr(module, name, moved.get(buffer, buffer))
    with torch_internals.unguarded():
        tables = []
        for weight in packed_weights:
            packed.follow_parts(weight, device)
            tables += bitsandbytes.tables_of(weight)
        for tensor in filter(torch_internals.is_plain, (*parameters, *moved.values(), *tables)):
            values = dense(tensor.data)
            transport.broadcast(values, 0, "receiving the buffers")
            write_back(tensor, values)


def share_buffers(model: nn.Module, stage_of: Mapping[str, int], pipeline: Transport) -> None:
    """In a pipeline, only the stage that runs a module updates its batch statistics."""
    for name, stage in stage_of.items():
        buffer, activity = model.get_buffer(name), f"sharing {name} with the other pipeline stages"
        # A quantisation observer gives its buffers their shapes when it first runs.
        sizes = torch.tensor([*buffer.shape, *[-1] * _MOST_DIMENSIONS][:_MOST_DIMENSIONS], device=buffer.device)
        pipeline.broadcast(sizes, stage, activity)
        if (shape := tuple(size for size in sizes.tolist() if size >= 0)) != buffer.shape:
            buffer.data = buffer.new_zeros(shape)
        pipeline.broadcast(values := dense(buffer.data), stage, activity)
        write_back(buffer, values)
