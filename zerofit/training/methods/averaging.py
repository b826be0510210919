"""An exponential moving average of the trainable weights, sharded as they are."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from zerofit.engine import Engine
from zerofit.training.run import Method, Run, check_share

AVERAGE = "moving_average"


def update_average(engine: Engine, decay: float) -> None:
    """Call it on every rank, after a step. The average starts from the weights at the first call, or a checkpoint's."""
    engine.add_companion(AVERAGE)
    engine.for_each_shard(lambda _, mean, weights: mean.lerp_(weights, 1 - decay), AVERAGE, "weight", writes=AVERAGE)


def _swap(_shard: Any, average: Tensor, weights: Tensor) -> None:
    held = weights.clone()
    weights.copy_(average)
    average.copy_(held)


@contextmanager
def averaged_weights(engine: Engine) -> Iterator[None]:
    """On every rank. Inside, the model has the average: to evaluate or to export, but not to train or checkpoint."""
    engine.add_companion(AVERAGE)
    engine.for_each_shard(_swap, AVERAGE, "weight", writes=(AVERAGE, "weight"))
    try:
        yield
    finally:
        engine.for_each_shard(_swap, AVERAGE, "weight", writes=(AVERAGE, "weight"))


class MovingAverage(Method):
    """Evaluations use the average. `decay` is for each step, however seldom it is updated."""

    def __init__(self, decay: float = 0.999, every: int = 1) -> None:
        self._decay, self._every = check_share("decay", decay, excluded=1), max(every, 1)

    def on_start(self, run: Run) -> None:
        run.engine.add_companion(AVERAGE)

    def on_step(self, run: Run) -> None:
        if not run.step % self._every:
            update_average(run.engine, self._decay**self._every)

    def around_evaluation(self, run: Run) -> AbstractContextManager[Any]:
        return averaged_weights(run.engine)
