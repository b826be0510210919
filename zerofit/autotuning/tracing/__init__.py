"""Follows one pass, on real or fake tensors, for the tuner and the planner."""
