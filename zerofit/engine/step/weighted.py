"""The passes of `train_batch` and `eval_batch`: a batch in micro-batches, each weighted by its samples or tokens."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.ordering.control import Control
from zerofit.engine.data import batches
from zerofit.zero.model import Weighting

TRAIN, EVALUATE = "engine.train_batch()", "engine.eval_batch()"


class MicroBatches(NamedTuple):
    batch: Any
    samples: int
    size: int
    loss_of: Callable[[Any], Any]

    @property
    def number(self) -> int:
        return math.ceil(self.samples / self.size)

    def run(self, index: int, device: torch.device, *, on_a_copy: bool = False) -> Any:
        """What `loss_fn` returns for one of them."""
        micro_batch = batches.take_samples(self.batch, slice(index * self.size, (index + 1) * self.size))
        return self.loss_of(batches.to_device(micro_batch, device, copy=on_a_copy))

    def loss_and_count(self, index: int, result: Any) -> tuple[Tensor, Tensor | float]:
        return batches.loss_and_count(result, min(self.size, self.samples - index * self.size))


class Weights:
    """Adds up those of one batch's micro-batches, and their weighted losses."""

    def __init__(self, control: Control, device: torch.device, scaled_passes: int | None = None) -> None:
        """`scaled_passes` is the usual number of micro-batches, if the loss is scaled for fp16."""
        self._control, self._device, self._scaled_passes, self._unit = control, device, scaled_passes, 1.0
        self.total = Weighting(*torch.zeros(2, dtype=torch.float64, device=device))

    def agree_on_unit(self, first_count: Tensor | float) -> None:
        """fp16 gradients overflow if weighted by thousands of tokens, so ranks agree on a unit for the counts."""
        if self._scaled_passes:
            largest = max(1.0, *self._control.all_gather(TRAIN, float(first_count)).values())
            self._unit = 2.0 ** math.ceil(math.log2(largest * self._scaled_passes))

    def add(self, loss: Tensor, count: Tensor | float) -> Tensor:
        """Gives the weight."""
        weight = batches.as_scalar(count, self._device) / self._unit
        weighted = torch.where(weight > 0, loss.detach().sum() * weight, 0)  # a mean of nothing is NaN
        self.total = Weighting(self.total.weight + weight, self.total.loss + weighted)
        return weight


def run_in_turn(
    micro_batches: MicroBatches,
    weights: Weights,
    device: torch.device,
    backward: Callable[[Tensor, Tensor, bool], None] | None,
) -> None:
    """Without a pipeline. `backward` gets a loss, its weight, and whether it is the last."""
    for index in range(micro_batches.number):
        loss, count = micro_batches.loss_and_count(index, micro_batches.run(index, device))
        if index == 0:
            weights.agree_on_unit(count)
        weight = weights.add(loss, count)
        if backward:
            backward(loss, weight, index == micro_batches.number - 1)
    if not micro_batches.samples:
        weights.agree_on_unit(0)
