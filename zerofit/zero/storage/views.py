"""Finds the user's tensors that view a weight's memory. torch counts those, but keeps no list of them."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Container
from functools import cached_property

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.zero.storage.window import LastingView


class Views:
    """Its first answer goes through all of Python's objects, so ask only where a storage's count shows a view."""

    @cached_property
    def _by_storage(self) -> dict[int | None, list[Tensor]]:
        found = defaultdict(list)
        gc.unfreeze()  # frozen objects are not listed. To freeze all again would keep the run's garbage for good.
        objects = gc.get_objects()
        engines = {id(value.tensor) for value in objects if issubclass(type(value), LastingView)}
        for value in objects:
            if (
                type(value) in (Tensor, nn.Parameter)
                and id(value) not in engines
                and torch_internals.is_plain(value)
                and value.numel()
                and not value.is_inference()
            ):
                found[torch_internals.storage_id(value)].append(value)
        return found

    def in_storage_of(self, tensor: Tensor) -> list[Tensor]:
        return self._by_storage.get(torch_internals.storage_id(tensor), [])

    def of(self, tensor: Tensor) -> list[Tensor]:
        """The plain tensors and parameters whose memory overlaps this one's."""
        return _overlapping(self.in_storage_of(tensor), tensor)


class KnownViews:
    """What the last search found in a flat's storage. Another search is needed only when the count shows more."""

    def __init__(self, users: int) -> None:
        self._unexplained, self.has_searched = users, False
        self._found: list[weakref.ref[Tensor]] = []

    def _alive(self, full: Tensor) -> list[Tensor]:
        storage, views = torch_internals.storage_id(full), (ref() for ref in self._found)
        return [view for view in views if view is not None and torch_internals.storage_id(view) == storage]

    def current(self, full: Tensor, views: Views, users: int) -> list[Tensor]:
        """`users` includes the parameters that have left the storage since `remember`."""
        alive = self._alive(full)
        has_new = users - len(alive) > self._unexplained
        return views.in_storage_of(full) if has_new else alive

    def remember(self, full: Tensor, found: list[Tensor], parameters: Container[Tensor], users: int) -> None:
        """When all parameters view the storage again."""
        self.has_searched = True
        self._found = [weakref.ref(view) for view in found if view not in parameters]
        self._unexplained = users - len(self._alive(full))


def give_own_memory(candidates: list[Tensor], weights: list[Tensor]) -> None:
    """After `old = p.data; p.data = new`, `old` must keep its values, and these weights are about to be overwritten."""
    pairs = [(view, weight) for weight in weights for view in _overlapping(candidates, weight)]
    for view, weight in pairs:
        if torch_internals.base_of(view) is not torch_internals.base_of(weight):  # those are the engine's
            view.data = view.detach().clone()


def _overlapping(candidates: list[Tensor], tensor: Tensor) -> list[Tensor]:
    start, stop = byte_span(tensor)
    spans = ((view, byte_span(view)) for view in candidates)
    return [view for view, span in spans if view is not tensor and span[0] < stop and start < span[1]]


def byte_span(tensor: Tensor) -> tuple[int, int]:
    """From its first byte in its storage, to after its last."""
    first, width = int(tensor.storage_offset()), tensor.element_size()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * width, (last + 1) * width
