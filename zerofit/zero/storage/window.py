"""A flat's views of a borrowed buffer."""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from zerofit import torch_internals


@dataclass(slots=True)
class LastingView:
    """One that may outlast a window's `close`, since it is not used until the next `open`."""

    tensor: Tensor
    ticket: object
    """The window's, which counts the references to it."""


class Window:
    """Shows one buffer after another as `full`, and as some `views` of that.

    Its storage object is its own, and no pool or collective refers to it, so its users can be counted. Making views
    is much of what a gather costs the host, so where torch can put other memory under a storage, they are made once.
    """

    full: Tensor
    views: list[Tensor]

    def __init__(self) -> None:
        self._storage: torch.UntypedStorage | None = None
        self._emptied: torch.UntypedStorage | None = None
        """While it is open, the storage that has given it its memory, and will take it back."""
        self.ticket: object | None = None
        """For a `LastingView`. None unless its memory can be swapped."""

    @property
    def lasting_views(self) -> int:
        """How many there are, up to a constant."""
        return sys.getrefcount(self.ticket) if self.ticket else 0

    def open(self, buffer: Tensor, cut: Callable[[Tensor], list[Tensor]]) -> bool:
        """Gives whether its tensors are those of the last time."""
        start = int(buffer.storage_offset()) * buffer.element_size()
        memory = buffer.untyped_storage()[start : start + buffer.nbytes]
        if self._storage is not None:
            torch_internals.swap_memory(self._storage, memory)
            self._emptied = memory
            return True
        with torch.inference_mode(False):  # they outlive an evaluation
            self.full = buffer.new_empty(0).set_(memory)
            self.views = cut(self.full)
        if torch_internals.CAN_SWAP_MEMORY:
            self._storage, self._emptied = memory, torch.UntypedStorage(0, device=buffer.device)
            self.ticket = object()
        return False

    def close(self) -> None:
        """Only when no other tensors than lasting views look into it: they are left without memory."""
        if self._storage is not None and self._emptied is not None:
            torch_internals.swap_memory(self._storage, self._emptied)
            self._emptied = None
        else:
            self.abandon()

    def abandon(self) -> None:
        """Whatever still views it keeps the memory."""
        self._storage = self._emptied = self.ticket = None
        self.views = []
        vars(self).pop("full", None)
