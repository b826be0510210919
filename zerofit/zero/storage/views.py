"""Finds the user's tensors that view a weight's memory. torch counts those, but keeps no list of them."""

import gc
from collections import defaultdict
from functools import cached_property

from torch import Tensor, nn

from zerofit import torch_internals


class Views:
    """Its first answer goes through all of Python's objects, so ask only where a storage's count shows a view."""

    @cached_property
    def _by_storage(self) -> dict[int | None, list[Tensor]]:
        found = defaultdict(list)
        for value in gc.get_objects():
            if (
                type(value) in (Tensor, nn.Parameter)
                and torch_internals.is_plain(value)
                and value.numel()
                and not value.is_inference()
            ):
                found[torch_internals.storage_id(value)].append(value)
        return found

    def give_own_memory(self, weights: list[Tensor]) -> None:
        """After `old = p.data; p.data = new`, `old` must keep its values, and these are about to be overwritten."""
        for weight in weights:
            for view in self.of(weight):
                if torch_internals.base_of(view) is not torch_internals.base_of(weight):  # those are the engine's
                    view.data = view.detach().clone()

    def of(self, tensor: Tensor) -> list[Tensor]:
        """The plain tensors and parameters whose memory overlaps this one's."""
        start, stop = byte_span(tensor)
        spans = ((view, byte_span(view)) for view in self._by_storage.get(torch_internals.storage_id(tensor), ()))
        return [view for view, span in spans if view is not tensor and span[0] < stop and start < span[1]]


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """From its first byte in its storage, to after its last."""
    first, width = int(tensor.storage_offset()), tensor.element_size()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * width, (last + 1) * width
