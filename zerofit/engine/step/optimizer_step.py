"""One optimizer step: finish the reduction, unscale, check, clip, update and clear, in that order."""

import logging
import math
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.engine.step.precision import LossScaler
from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel
from zerofit.zero.step.updater import Selection, Updater

_log = logging.getLogger("zerofit")

# Skipped steps in a row, not counting those that a smaller loss scale may cure, before the run is stopped.
_MOST_HOPELESS_STEPS = 10


class Weighting(NamedTuple):
    """This rank's sum of its micro-batches' weights, and of their weighted losses."""

    weight: Tensor
    loss: Tensor


class StepResult(NamedTuple):
    norm: float
    skipped: bool
    mean_loss: float


class OptimizerStep:
    def __init__(self, model: ShardedModel, updater: Updater, scaler: LossScaler, clip: float) -> None:
        self._model, self._updater, self.scaler, self._clip = model, updater, scaler, clip
        self._hopeless_steps = 0
        model.gradients.loss_scale = scaler.scale

    def run(self, weighting: Weighting) -> StepResult:
        model = self._model
        selection = model.finish_gradients(self._updater)
        try:
            sums = torch.stack([self._updater.local_sum_squares(selection, model.world.device), *weighting])
            # The only time in a step that the host waits for the device.
            squares, weight, loss = model.world.add_up(sums, "adding up the gradient norm")
            # A total is the sum over one group of ranks, and a tensor-parallel group weighs the same batch many times.
            divisor = (weight or 1) / (model.mesh.shape.replicate * model.mesh.shape.tensor)
            unscale = 1 / (self.scaler.scale * divisor)
            norm = math.sqrt(squares) * unscale
            skipped = not math.isfinite(norm)
            if skipped:
                self._skip(selection)
            else:
                self._hopeless_steps = 0
                clipping = min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0
                model.update(self._updater, selection, unscale * clipping)
        finally:
            model.gradients.clear(set(self._updater.parameters()))
        self.scaler.record(overflow=skipped)
        model.gradients.loss_scale = self.scaler.scale
        return StepResult(norm, skipped, loss / (weight or 1))

    def _skip(self, selection: Selection) -> None:
        if self.scaler.can_shrink:
            return
        self._hopeless_steps += 1
        name = self._model.first_non_finite(self._updater, selection)
        if self._hopeless_steps >= _MOST_HOPELESS_STEPS:
            raise ZerofitError(
                f"The gradient of {name} is infinite or NaN, as some gradient was in each of the last "
                f"{self._hopeless_steps} steps. The weights are those of the last good step. Check the data and "
                "the loss, lower the learning rate, or use bf16 in place of fp16."
            )
        if self._model.world.rank == 0:
            _log.warning("zerofit: skipped a step, because the gradient of %s is infinite or NaN.", name)
