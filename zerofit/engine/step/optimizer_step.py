"""What the engine does about a step whose gradient is not finite."""

import logging

from zerofit.engine.step.precision import LossScaler
from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel, StepResult, Weighting

_log = logging.getLogger("zerofit")

# Skipped steps in a row, not counting those that a smaller loss scale may cure, before the run is stopped.
_MOST_HOPELESS_STEPS = 10


class OptimizerStep:
    def __init__(self, model: ShardedModel, scaler: LossScaler, clip: float) -> None:
        self._model, self._scaler, self._clip = model, scaler, clip
        self._hopeless_steps = 0

    def run(self, weighting: Weighting) -> StepResult:
        # While the loss scale can shrink, an overflow is routine, and nobody needs to know where it was.
        result = self._model.step(weighting, self._clip, finds_non_finite=not self._scaler.can_shrink)
        if result.non_finite:
            self._count_hopeless_step(result.non_finite)
        elif not result.skipped:
            self._hopeless_steps = 0
        self._scaler.record(overflow=result.skipped)
        return result

    def _count_hopeless_step(self, name: str) -> None:
        self._hopeless_steps += 1
        if self._hopeless_steps >= _MOST_HOPELESS_STEPS:
            raise ZerofitError(
                f"The gradient of {name} is infinite or NaN, as some gradient was in each of the last "
                f"{self._hopeless_steps} steps. The weights are those of the last good step. Check the data and "
                "the loss, lower the learning rate, or use bf16 in place of fp16."
            )
        if self._model.world.rank == 0:
            _log.warning("zerofit: skipped a step, because the gradient of %s is infinite or NaN.", name)
