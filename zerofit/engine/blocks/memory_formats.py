"""Keeps a channels-last model channels-last, although its weights become row-major in their flat buffers.

A convolution runs channels-last if its weight or its input is. So the input carries the format in the weight's place.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.zero.hooks import do_nothing

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def _is_channels_last(weight: Tensor) -> bool:
    # By its strides, since a kernel of size 1 counts as contiguous in both formats.
    row_major = torch.empty(weight.shape, device="meta").stride()
    return weight.stride() != row_major and weight.is_contiguous(memory_format=_CHANNELS_LAST[weight.dim()])


def channels_last_convolutions(model: nn.Module) -> list[nn.Module]:
    """Ask before the model is sharded."""
    with torch_internals.unguarded():
        return [
            module
            for module in model.modules()
            if isinstance(module, _CONVOLUTIONS)
            and any(_is_channels_last(p) for p in module.parameters(recurse=False) if p.dim() in _CHANNELS_LAST)
        ]


class ChannelsLastInput:
    """A forward pre-hook. A copy or a pickle of the model gets one that does nothing."""

    def __call__(self, module: Any, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        dimensions = len(module.kernel_size) + 2
        if not args or not isinstance(args[0], Tensor) or args[0].dim() != dimensions:  # a sample without a batch
            return None
        return args[0].to(memory_format=_CHANNELS_LAST[dimensions]), *args[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (do_nothing,)
