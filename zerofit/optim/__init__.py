"""Optimizers and schedules, and how one optimizer step is run on fragments of parameters."""
