"""Predictions of a candidate's memory and step time, for the tuner and the planner."""
