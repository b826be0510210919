"""Lets every rank run a method of an optimizer whose state lies on owners, over all of its parameters.

Only what each owner does to its own counts. The other ranks work on stand-ins, so that the method finds the same
parameters and keys everywhere, and takes the same path.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.comm.ordering.control import Control
from zerofit.zero.plan.policy import Policy


class _Scratch:
    """NaN of any shape, which can be written. All share the memory of the largest."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._buffers = device, dict[torch.dtype, Tensor]()

    def like(self, shape: Any, dtype: torch.dtype) -> Tensor:
        size = torch.Size(shape).numel()
        if dtype not in self._buffers or len(self._buffers[dtype]) < size:
            fill = torch.nan if dtype.is_floating_point else 0
            self._buffers[dtype] = torch.full((size,), fill, dtype=dtype, device=self._device)
        return self._buffers[dtype][:size].view(shape)


def _outline(value: Any) -> Any:
    """As JSON: a number as it is, and of a tensor its type and shape, or its one value."""
    if isinstance(value, Tensor):
        number = value.item() if not value.dim() and not value.is_complex() else None
        return {"$tensor": [str(value.dtype).removeprefix("torch."), list(value.shape), number]}
    return value if isinstance(value, int | float | str) else None


def _from_outline(outline: Any, scratch: _Scratch) -> Any:
    if isinstance(outline, dict) and "$tensor" in outline:
        name, shape, number = outline["$tensor"]
        dtype = getattr(torch, name)
        return scratch.like(shape, dtype) if number is None else torch.tensor(number, dtype=dtype, device="cpu")
    if isinstance(outline, dict):
        return {key: _from_outline(item, scratch) for key, item in outline.items()}
    return [_from_outline(item, scratch) for item in outline] if isinstance(outline, list) else outline


@contextmanager
def standing_in(
    optimizer: Optimizer,
    trained: dict[Tensor, torch.dtype],
    masters: dict[Tensor, Tensor],
    policy: Policy,
    device: torch.device,
    control: Control,
    name: str,
) -> Iterator[None]:
    """On every rank. `trained` has the master weights' types, and `masters` those that this rank owns."""
    parameters, scratch, state = list(trained), _Scratch(device), optimizer.state
    mine = {at: torch_internals.tree_map(_outline, state[p]) for at, p in enumerate(parameters) if state.get(p)}
    outlines = {int(at): each for theirs in control.all_gather(name, mine).values() for at, each in theirs.items()}
    originals = {parameter: parameter.data for parameter in parameters}
    may_lack_values = policy.reshards_weights or policy.is_pipelined
    try:
        for at, parameter in enumerate(parameters):
            if parameter in masters:
                parameter.data = masters[parameter]
                continue
            if policy.maps_weights:  # a write would linger in this rank's private pages
                parameter.data = parameter.data.to(trained[parameter], copy=True)
            elif may_lack_values or (parameter.dtype, parameter.device) != (trained[parameter], device):
                parameter.data = scratch.like(parameter.shape, trained[parameter])
            if at in outlines:
                state[parameter] = _from_outline(outlines[at], scratch)
        yield
        masters.update({parameter: parameter.data for parameter in masters})
    finally:
        for parameter, original in originals.items():
            parameter.data = original
            if parameter not in masters:
                state.pop(parameter, None)
