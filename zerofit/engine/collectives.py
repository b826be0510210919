"""Collectives for the user's own values. Each begins with a meeting, so a rank that comes early serves the others."""

from typing import Any

import torch
from torch import Tensor

from zerofit.device import dense
from zerofit.errors import RankError
from zerofit.zero.model import ShardedModel


def gather(model: ShardedModel, value: Any, to: int | None) -> list[Any]:
    world, call = model.world, "engine.gather_from_ranks()"
    receivers = range(world.size) if to is None else [to]
    if not isinstance(value, Tensor):
        values = [theirs for _, theirs in model.meet(call, [world.rank, value]).values()]
        return values if world.rank in receivers else []
    shapes = [shape for _, shape in model.meet(f"{call} of {value.dtype}", [world.rank, list(value.shape)]).values()]
    mine = dense(value.detach().to(world.device)).view(-1)
    outgoing = [mine if rank in receivers else mine[:0] for rank in range(world.size)]
    sizes = [torch.Size(shape).numel() * (world.rank in receivers) for shape in shapes]
    parts = world.transport.all_to_all(outgoing, sizes, call)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)] if world.rank in receivers else []


def add_up(model: ShardedModel, tensor: Tensor) -> Tensor:
    call = "engine.sum_over_ranks()"
    if len(kinds := model.meet(call, f"{tensor.dtype} {tuple(tensor.shape)}")) > 1:
        raise RankError(f"The ranks passed different tensors to {call}: {kinds}. Pass the same type and shape.")
    total = dense(tensor.detach().to(model.world.device, copy=True))
    model.world.transport.all_reduce(total, call)
    return total
