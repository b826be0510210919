"""Tensor parallelism. Each rank has a part of some layers' weights, as ordinary parameters that ZeRO then shards,
and activations move between the ranks as DTensors."""

from zerofit.parallel.loss import cross_entropy

__all__ = ["cross_entropy"]
