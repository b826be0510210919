"""Cutting a batch of any nesting into micro-batches, and moving them to the device."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from zerofit.errors import ZerofitError


def map_tensors(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply to each tensor, and to each list of strings, which is how torch collates text."""
    if isinstance(batch, Mapping):
        return type(batch)({key: map_tensors(function, value) for key, value in batch.items()})  # type: ignore[call-arg]
    if isinstance(batch, list | tuple) and not (batch and all(isinstance(item, str) for item in batch)):
        items = [map_tensors(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return function(batch)


def to_device(batch: Any, device: torch.device, *, copy: bool = False) -> Any:
    def move(value: Any) -> Any:
        return value.to(device, non_blocking=True, copy=copy) if isinstance(value, Tensor) else value

    return map_tensors(move, batch)


def _is_per_sample(value: Any) -> bool:
    return value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)


def count_samples(batch: Any) -> int:
    if batch is None:
        return 0
    sizes: set[int] = set()
    map_tensors(lambda value: sizes.add(len(value)) if _is_per_sample(value) else None, batch)
    if len(sizes) != 1:
        raise ZerofitError(
            f"engine.train_batch() splits a batch along the first dimension of its tensors, but found the lengths "
            f"{sorted(sizes)}. Give all tensors one length, or call engine.backward() and engine.step() yourself."
        )
    return sizes.pop()


def take_samples(batch: Any, samples: slice) -> Any:
    return map_tensors(lambda value: value[samples] if _is_per_sample(value) else value, batch)


def check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        fix = "Take its `.loss`." if hasattr(loss, "loss") else "Return the mean loss."
        raise ZerofitError(f"The loss must be a tensor with one value, but got {found}. {fix}")


def loss_and_count(result: Any, samples: int) -> tuple[Tensor, Tensor | float]:
    """From what a `loss_fn` returned."""
    loss, count = result if isinstance(result, tuple) and len(result) == 2 else (result, samples)
    check_loss(loss)
    if not (count.numel() == 1 if isinstance(count, Tensor) else isinstance(count, numbers.Real)):
        found = f"shape {tuple(count.shape)}" if isinstance(count, Tensor) else type(count).__name__
        raise ZerofitError(f"A pair must be (loss, count), but its second part has {found}. Return the loss alone.")
    return loss, count


def as_scalar(count: Tensor | float, device: torch.device) -> Tensor:
    if isinstance(count, Tensor) and count.device == device:
        return count.detach().float().reshape(())
    return torch.full((), float(count), device=device)  # copying it over would wait for the device
