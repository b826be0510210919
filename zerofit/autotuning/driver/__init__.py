"""Runs in the tuner's own process, without torch: chooses trials, launches them and keeps the record."""
