"""The engine: the training loop's front, with accumulation, precision, clipping, schedules and data loading."""

from zerofit.engine.engine import Engine
from zerofit.engine.setup import OptimizerSource, SchedulerSource, build_engine

__all__ = ["Engine", "OptimizerSource", "SchedulerSource", "build_engine"]
