"""The training loop, the monitors and the methods. They are built on the engine's public API."""

from zerofit.training.evaluation import evaluate
from zerofit.training.loop import fit
from zerofit.training.methods.attribution import GradientStatistics
from zerofit.training.methods.averaging import MovingAverage, averaged_weights, update_average
from zerofit.training.methods.freezing import LayerFreezing, freeze_layers
from zerofit.training.methods.inputs import (
    ChannelsLast,
    ProgressiveResizing,
    SequenceLengthWarmup,
    resize_images,
    shorten_sequences,
    to_channels_last,
)
from zerofit.training.methods.labels import LabelSmoothing, MixUp, mix_up, smooth_labels
from zerofit.training.methods.pruning import Pruning, hold_masks, prune, rewind
from zerofit.training.methods.selection import SelectiveBackprop, select_hardest
from zerofit.training.run import Callback, Run

__all__ = [
    "Callback",
    "ChannelsLast",
    "GradientStatistics",
    "LabelSmoothing",
    "LayerFreezing",
    "MixUp",
    "MovingAverage",
    "ProgressiveResizing",
    "Pruning",
    "Run",
    "SelectiveBackprop",
    "SequenceLengthWarmup",
    "averaged_weights",
    "evaluate",
    "fit",
    "freeze_layers",
    "hold_masks",
    "mix_up",
    "prune",
    "resize_images",
    "rewind",
    "select_hardest",
    "shorten_sequences",
    "smooth_labels",
    "to_channels_last",
    "update_average",
]
