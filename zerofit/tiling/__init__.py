"""Runs what treats each token alone on a tile of the tokens at a time, so that its activations never exist for the
whole sequence. The config's `tiling` does that to a Hugging Face model, and these functions to any other."""

from zerofit.tiling.functions import cross_entropy, log_probs, tiled

__all__ = ["cross_entropy", "log_probs", "tiled"]
