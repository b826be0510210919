"""The engine: the training loop's front, with accumulation, precision, clipping, schedules and data loading."""

from zerofit.engine.build.builder import build_engine
from zerofit.engine.build.optimizers import OptimizerSource, SchedulerSource
from zerofit.engine.engine import Engine

__all__ = ["Engine", "OptimizerSource", "SchedulerSource", "build_engine"]
