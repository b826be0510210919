"""Optimizers and schedules, and how one optimizer step is run on pieces of parameters."""
