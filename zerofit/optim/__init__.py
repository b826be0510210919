"""Optimizers and schedules, and how one optimizer step is run on operands of parameters."""
