"""`train_batch` up to its update, and `eval_batch`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.engine.batching import Batching
from zerofit.engine.data import batches
from zerofit.engine.progress import Progress
from zerofit.engine.step.backward import BackwardPasses
from zerofit.engine.step.pipelined import run_in_stages
from zerofit.engine.step.stage import Stage
from zerofit.engine.step.weighted import EVALUATE, TRAIN, MicroBatches, Weights, run_in_turn
from zerofit.errors import ZerofitError
from zerofit.phases import Phases
from zerofit.zero.model import ShardedModel, Weighting


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each module is in its own mode again."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        model.train(modes[model])  # in which a model may do more, as a Hugging Face one chooses its kernels
        for module, mode in modes.items():
            module.training = mode


class WholeBatch:
    def __init__(
        self, model: ShardedModel, stage: Stage | None, phases: Phases, batch: Any, loss_of: Callable[[Any], Any]
    ) -> None:
        """There is a `stage` in a pipeline."""
        self._model, self._stage, self._phases, self._batch, self._loss_of = model, stage, phases, batch, loss_of
        self._samples = batches.count_samples(batch)

    def _micro_batches(self, size: int) -> MicroBatches:
        def loss_of(micro_batch: Any) -> Any:
            with self._phases.during("forward"):
                return self._loss_of(micro_batch)

        return MicroBatches(self._batch, self._samples, size, loss_of)

    def _size(self, batching: Batching) -> int:
        return batching.sizes.micro or math.ceil(self._samples / batching.sizes.accumulation) or 1

    def train(self, passes: BackwardPasses, progress: Progress) -> Weighting:
        model, batching = self._model, progress.batching
        if progress.micro_steps:
            way_out = "Finish the accumulation that is under way first" + ", without the pipeline" * bool(self._stage)
            raise ZerofitError(f"{TRAIN} is a whole step. {way_out}.")
        passes.begin()
        if not self._samples:
            progress.loaders.note_backward()

        def backward(loss: Tensor, weight: Tensor, before_step: bool) -> None:
            with model.alone(TRAIN):
                passes.run(loss, weight, before_step)

        def run(size: int) -> Weighting:
            device = model.world.device
            weights = Weights(model.control, device, batching.accumulation() if progress.scaler.enabled else None)
            if self._stage:
                run_in_stages(self._stage, self._micro_batches(size), weights, passes)
            else:
                run_in_turn(self._micro_batches(size), weights, device, backward)
            return weights.total

        with model.running():
            return batching.splitter.run(model, run) if batching.splitter else run(self._size(batching))

    @torch.no_grad()
    def evaluate(self, batching: Batching) -> float:
        model, weights = self._model, Weights(self._model.control, self._model.world.device)
        micro_batches = self._micro_batches(batching.micro() if batching.splitter else self._size(batching))
        with model.running():
            if self._stage:
                run_in_stages(self._stage, micro_batches, weights, None)
            else:
                run_in_turn(micro_batches, weights, model.world.device, None)
        with model.alone(EVALUATE):
            model.control.barrier(EVALUATE)
            weight, loss = model.world.add_up(torch.stack(weights.total), EVALUATE)
        return loss / weight if weight else math.nan
