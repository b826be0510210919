"""Cross-entropy on logits that are split by vocabulary. Three numbers for each token travel, and no logit."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.parallel.group import Axis, Placement, TensorGroup


class _TokenLosses(torch.autograd.Function):
    """It keeps the logits as they came, and makes one fp32 copy at a time."""

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, group: Any, first: int) -> Tensor:
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
        largest = group.redistribute(wide.amax(-1, keepdim=True), Placement.PARTIAL_MAX, Placement.REPLICATED)
        wide -= largest
        places = (targets - first).unsqueeze(-1)
        is_here, places = (places >= 0) & (places < wide.shape[-1]), places.clamp(0, wide.shape[-1] - 1)
        mine = torch.stack([torch.where(is_here, wide.gather(-1, places), 0), wide.exp_().sum(-1, keepdim=True)])
        chosen, total = group.redistribute(mine, Placement.PARTIAL, Placement.REPLICATED)
        context.save_for_backward(logits, largest + total.log(), places, is_here)
        losses: Tensor = (total.log() - chosen).squeeze(-1)
        return losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        logits, normaliser, places, is_here = context.saved_tensors
        shares = (logits - normaliser).exp_().scatter_add_(-1, places, -is_here.to(normaliser.dtype))
        return shares.mul_(gradient.unsqueeze(-1)).to(logits.dtype), None, None, None


def split_cross_entropy(group: Any, chunk: Tensor, axis: Axis, targets: Tensor, ignore_index: int) -> Tensor:
    """For each target. One outside the vocabulary gives NaN, so that no rank has to wait for its device to check."""
    losses = _TokenLosses.apply(chunk, targets, group, group.index * -(-axis.length // group.size))
    losses = losses * torch.where((targets < 0) | (targets >= axis.length), torch.nan, 1).masked_fill(
        targets == ignore_index, 0
    )
    return torch.as_tensor(losses)


def cross_entropy(
    logits: Tensor, targets: Tensor, *, ignore_index: int = -100, reduction: Literal["mean", "sum", "none"] = "mean"
) -> Tensor:
    """For logits of shape (..., vocabulary), from a head of the style "vocabulary" or an ordinary one."""
    if logits.shape[:-1] != targets.shape or reduction not in ("mean", "sum", "none"):
        raise ZerofitError(
            f"cross_entropy needs a target for each row of logits, and mean, sum or none; but got logits of shape "
            f"{tuple(logits.shape)}, targets of shape {tuple(targets.shape)} and {reduction!r}."
        )
    if (group := TensorGroup.of(logits)) and (split := group.unwrap(logits, -1)):
        losses = split_cross_entropy(group, *split, targets, ignore_index)
    else:
        rows = logits.to(torch.promote_types(logits.dtype, torch.float32)).reshape(-1, logits.shape[-1])
        losses = F.cross_entropy(rows, targets.flatten(), ignore_index=ignore_index, reduction="none").view_as(targets)
    return (
        losses
        if reduction == "none"
        else losses.sum() / ((targets != ignore_index).sum() if reduction == "mean" else 1)
    )
