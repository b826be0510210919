"""Methods that make early steps cheaper by shrinking the inputs, and one that changes their layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from zerofit.engine.data.batches import map_tensors
from zerofit.errors import ZerofitError
from zerofit.training.run import Callback, Method, Run, check_share


def _tensors_of(batch: Any) -> list[Tensor]:
    found: list[Any] = []
    map_tensors(found.append, batch)
    return [value for value in found if isinstance(value, Tensor)]


def _is_images(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() == 4 and value.is_floating_point()


def _ramp(run: Run, start: float, until: float) -> float:
    return start + (1 - start) * min(run.progress / until, 1)


def _length_of(batch: Any) -> int:
    """That of the first tensor of token ids, or else of the first with a second dimension."""
    sequences = sorted((each for each in _tensors_of(batch) if each.dim() > 1), key=Tensor.is_floating_point)
    if not sequences:
        raise ZerofitError("The batch has no tensor of shape (samples, length, ...), so there is nothing to shorten.")
    return sequences[0].shape[1]


def shorten_sequences(batch: Any, length: int) -> Any:
    """Keeps the first `length` positions of each tensor that is as long as the tokens. Pad on the right."""
    full = _length_of(batch)

    def shorten(value: Any) -> Any:
        is_sequence = isinstance(value, Tensor) and value.dim() > 1 and value.shape[1] == full
        return value[:, :length].contiguous() if is_sequence else value

    return map_tensors(shorten, batch) if length < full else batch


class SequenceLengthWarmup(Method):
    """The length grows from `start` of the whole to all of it at `until` of the run, in steps of `multiple`."""

    def __init__(self, start: float = 0.125, until: float = 0.3, multiple: int = 8) -> None:
        self._start, self._until = check_share("start", start), check_share("until", until, excluded=0)
        self._multiple = max(multiple, 1)

    def on_batch(self, run: Run, batch: Any) -> Any:
        if (share := _ramp(run, self._start, self._until)) >= 1:
            return batch
        return shorten_sequences(batch, max(int(share * _length_of(batch)) // self._multiple, 1) * self._multiple)

    def conflict_with(self, other: Callback) -> str | None:
        if isinstance(other, ProgressiveResizing):
            return "One is for tokens and the other for images, and a model's tokens depend on its images' size."
        return super().conflict_with(other)


def resize_images(batch: Any, scale: float, multiple: int = 4) -> Any:
    """Scales each (samples, channels, height, width) tensor, and the labels that have a value for each pixel."""
    if not (images := list(filter(_is_images, _tensors_of(batch)))):
        raise ZerofitError("The batch has no floating-point tensor of shape (samples, channels, height, width).")
    full = images[0].shape[2:]
    size = [min(side, max(round(side * scale / multiple), 1) * multiple) for side in full]

    def resize(value: Any) -> Any:
        if not isinstance(value, Tensor) or value.dim() not in (3, 4) or value.shape[-2:] != full:
            return value
        planes = value.float() if value.dim() == 4 else value[:, None].float()
        mode = {"mode": "bilinear", "antialias": True} if value.is_floating_point() else {"mode": "nearest-exact"}
        return F.interpolate(planes, size, **mode).to(value.dtype).reshape(*value.shape[:-2], *size)

    return map_tensors(resize, batch) if scale < 1 and size != list(full) else batch


class ProgressiveResizing(Method):
    """The sides grow from `start` of their size to all of it at `until` of the run."""

    def __init__(self, start: float = 0.5, until: float = 0.75, multiple: int = 4) -> None:
        self._start, self._until = check_share("start", start), check_share("until", until, excluded=0)
        self._multiple = max(multiple, 1)

    def on_batch(self, run: Run, batch: Any) -> Any:
        return resize_images(batch, _ramp(run, self._start, self._until), self._multiple)


def to_channels_last(batch: Any) -> Any:
    """A convolution follows the layout of its input. The weights stay as they lie in the engine's buffers."""
    return map_tensors(lambda x: x.contiguous(memory_format=torch.channels_last) if _is_images(x) else x, batch)


class ChannelsLast(Method):
    def on_batch(self, run: Run, batch: Any) -> Any:
        return to_channels_last(batch)
