"""Collectives for the user's own values. Each begins with a rendezvous, so an early rank serves the others."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.ordering.control import Control
from zerofit.comm.world import World
from zerofit.device import dense
from zerofit.errors import RankError


class _FromRank(NamedTuple):
    rank: int  # so that equal values do not merge
    value: Any


def _from_each_rank(world: World, control: Control, name: str, value: Any) -> list[Any]:
    return [message.value for message in control.all_gather(name, _FromRank(world.rank, value)).values()]


def gather(world: World, control: Control, value: Any, to: int | None) -> list[Any]:
    call = "engine.gather_from_ranks()"
    receivers = range(world.size) if to is None else [to]
    receives = world.rank in receivers
    if not isinstance(value, Tensor):
        values = _from_each_rank(world, control, call, value)
        return values if receives else []
    shapes = _from_each_rank(world, control, f"{call} of {value.dtype}", list(value.shape))
    mine = dense(value.detach().to(world.device)).view(-1)
    outgoing = [mine if rank in receivers else mine[:0] for rank in range(world.size)]
    sizes = [torch.Size(shape).numel() if receives else 0 for shape in shapes]
    parts = world.transport.all_to_all(outgoing, sizes, call)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)] if receives else []


def add_up(world: World, control: Control, tensor: Tensor) -> Tensor:
    call = "engine.sum_over_ranks()"
    if len(kinds := control.all_gather(call, f"{tensor.dtype} {tuple(tensor.shape)}")) > 1:
        raise RankError(f"The ranks passed different tensors to {call}: {kinds}. Pass the same type and shape.")
    total = dense(tensor.detach().to(world.device, copy=True))
    world.transport.all_reduce(total, call)
    return total
