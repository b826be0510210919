"""The passes of `train_batch`: a batch in micro-batches, each weighted by its count of samples or tokens."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zerofit.comm.ordering.control import Control
from zerofit.engine.data import batches
from zerofit.zero.model import Weighting


class WeightedPasses:
    def __init__(
        self,
        control: Control,
        device: torch.device,
        loss_of: Callable[[Any], Any],
        backward: Callable[[Tensor, Tensor, bool], None],
        scaled_passes: Callable[[], int] | None,
    ) -> None:
        """`scaled_passes` gives the usual number of micro-batches, if the loss is scaled for fp16."""
        self._control, self._device = control, device
        self._loss_of, self._backward, self._scaled_passes = loss_of, backward, scaled_passes

    def run(self, batch: Any, samples: int, size: int) -> Weighting:
        device, unit = self._device, 1.0
        weights, losses = torch.zeros(2, dtype=torch.float64, device=device)
        for start in range(0, samples, size):
            micro_batch = batches.to_device(batches.take_samples(batch, slice(start, start + size)), device)
            loss, count = batches.loss_and_count(self._loss_of(micro_batch), min(size, samples - start))
            if start == 0:
                unit = self._agree_on_unit(count)
            weight = batches.as_scalar(count, device) / unit
            self._backward(loss, weight, start + size >= samples)
            weights = weights + weight
            losses = losses + torch.where(weight > 0, loss.detach().sum() * weight, 0)  # a mean of nothing is NaN
        if not samples:
            self._agree_on_unit(0)
        return Weighting(weights, losses)

    def _agree_on_unit(self, count: Tensor | float) -> float:
        """fp16 gradients overflow if weighted by thousands of tokens, so ranks agree on a unit for the counts."""
        if not self._scaled_passes:
            return 1.0
        largest = max(1.0, *self._control.all_gather("engine.train_batch()", float(count)).values())
        return 2.0 ** math.ceil(math.log2(largest * self._scaled_passes()))
