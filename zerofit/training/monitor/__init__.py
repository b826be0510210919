"""Measures a run, and writes the figures where the config says."""

from zerofit.training.monitor.monitor import Monitor

__all__ = ["Monitor"]
