"""The engine's side of a step: precision, micro-batches and their weights, and skipped steps."""
