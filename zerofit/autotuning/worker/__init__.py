"""Runs inside a trial's workers, and measures. probe.py is the way in."""
