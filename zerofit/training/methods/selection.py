"""Selective backprop (Jiang et al., 2019): a cheap forward pass picks the samples that are worth a backward."""

import math
from typing import Any

import torch
from torch import Tensor

from zerofit.engine import Engine
from zerofit.engine.data.batches import count_samples, map_tensors, take_samples
from zerofit.engine.step.whole_batch import evaluating
from zerofit.errors import ZerofitError
from zerofit.training.evaluation import LossFunction
from zerofit.training.run import Method, Run, check_share


def select_hardest(engine: Engine, batch: Any, sample_losses: LossFunction, keep: float = 0.5) -> Any:
    """That share of the batch with the highest losses, in its order. `sample_losses` gives one for each sample."""
    samples, size = count_samples(batch), engine.train_micro_batch_size_per_gpu()
    with evaluating(engine), torch.no_grad():
        parts = [sample_losses(engine, take_samples(batch, slice(at, at + size))) for at in range(0, samples, size)]
    if not all(isinstance(part, Tensor) and part.dim() == 1 for part in parts) or sum(map(len, parts)) != samples:
        raise ZerofitError('`sample_losses` must give one loss for each sample, as reduction="none" does.')
    hardest = torch.cat(parts).argsort(descending=True, stable=True)[: math.ceil(keep * samples)].sort().values

    def choose(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [value[index] for index in hardest.tolist()]
        return value[hardest.to(value.device)] if isinstance(value, Tensor) and value.dim() else value

    return map_tensors(choose, batch)


class SelectiveBackprop(Method):
    """From `start` to `until` of the run, each rank trains on the hardest `keep` of its share."""

    def __init__(self, sample_losses: LossFunction, keep: float = 0.5, start: float = 0.5, until: float = 0.9) -> None:
        self._sample_losses, self._keep = sample_losses, check_share("keep", keep, excluded=0)
        self._start, self._until = check_share("start", start), check_share("until", until)

    def on_start(self, run: Run) -> None:
        if run.engine.config.pipeline.stages > 1:
            raise ZerofitError("SelectiveBackprop needs each sample's loss on all ranks. Use it without a pipeline.")

    def on_batch(self, run: Run, batch: Any) -> Any:
        is_on = self._start <= run.progress < self._until
        return select_hardest(run.engine, batch, self._sample_losses, self._keep) if is_on else batch
