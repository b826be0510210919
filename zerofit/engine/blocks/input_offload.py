"""Activation offload: the input of a recomputed block, which is all that it keeps, waits off the device."""

import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.parallel.group import TensorGroup
from zerofit.phases import Phases
from zerofit.tiling.tiles import is_in_tile
from zerofit.zero.storage.pages import Pages


class _Offloaded:
    """One input. Its memory on the device, `_raw`, is there until `leave`, and again from `fetch` to `take`."""

    def __init__(self, tensor: Any, pages: Pages, before: "_Offloaded | None") -> None:
        self._layout = (tensor.device_mesh, tensor.placements) if TensorGroup.of(tensor) else None
        self._full = tensor.shape, tensor.stride()
        values = tensor.detach().to_local() if self._layout else tensor.detach()
        self._like, self._device = torch.empty_like(values, device="meta"), values.device
        self._source: Tensor | None = values
        self._version, self._was_changed = torch_internals.version_of(values), False
        self._raw: Tensor | None = values.permute(self._like.dim_order()).reshape(-1).view(torch.uint8)
        self._pages, self._own = pages, pages.take(self._raw.nbytes)
        weakref.finalize(self, pages.give_back, self._own).atexit = False
        self._transfer: Future[None] = pages.move(self._own, self._raw, writes=True)
        self.before = weakref.ref(before) if before else None

    def leave(self) -> None:
        self._transfer.result()
        if self._source is not None:
            self._was_changed = torch_internals.version_of(self._source) != self._version
            self._source = self._raw = None

    def fetch(self) -> None:
        if self._raw is None:
            self._raw = torch.empty(self._like.nbytes, dtype=torch.uint8, device=self._device)
            self._transfer = self._pages.move(self._own, self._raw, writes=False)

    def take(self) -> Tensor:
        self.fetch()
        raw = self._raw
        assert raw is not None
        self.leave()
        self._raw = None
        if self._was_changed:
            raise RuntimeError(
                "The input of a recomputed block has been modified by an inplace operation. Clone it before you "
                "change it."
            )
        values = raw.view(self._like.dtype).as_strided(self._like.shape, self._like.stride())
        if not self._layout:
            return values
        shape, stride = self._full
        wrapped: Tensor = torch_internals.dtensors().DTensor.from_local(
            values, *self._layout, shape=shape, stride=stride
        )
        return wrapped


class InputOffload:
    """An input is written while its block runs, and dropped when the next block begins. It is read while the block
    after it runs its backward. So the device has two at a time, and the last block's never leaves."""

    def __init__(self, pages: Pages, phases: Phases) -> None:
        self.pages, self._phases = pages, phases
        self._newest: Callable[[], _Offloaded | None] = lambda: None

    def around(self, hidden: Any, checkpoint: Callable[[], Any]) -> Any:
        """Calls a function that saves `hidden` for backward."""
        outer = torch_internals.innermost_saved_tensor_hooks()
        # Another checkpoint around this one keeps nothing of it.
        is_inside_another = outer and not getattr(outer[0], "are_only_hooks", False)
        if not _can_leave(hidden) or is_inside_another or is_in_tile() or torch_internals.inside_autograd():
            return checkpoint()
        pack_other, unpack_other = outer or (_keep, _unless_changed)
        identity = id(hidden)  # the graph keeps the hooks, which must not keep the tensor

        def pack(tensor: Tensor) -> Any:
            return self._pack(tensor) if id(tensor) == identity else pack_other(tensor)

        def unpack(saved: Any) -> Tensor:
            return self._unpack(saved) if type(saved) is _Offloaded else unpack_other(saved)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return checkpoint()

    def _pack(self, tensor: Tensor) -> _Offloaded:
        with self._phases.during("offload"):
            if before := self._newest():
                before.leave()
            saved = _Offloaded(tensor, self.pages, before)
        self._newest = weakref.ref(saved)
        return saved

    def _unpack(self, saved: _Offloaded) -> Tensor:
        with self._phases.during("offload"):
            values = saved.take()
            if before := saved.before and saved.before():
                before.fetch()
        return values


def _can_leave(value: Any) -> bool:
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter) or not value.is_floating_point():
        return False
    local: Any = value
    local = local.to_local() if TensorGroup.of(value) else local
    return bool(local.numel()) and local.layout is torch.strided and not local.is_nested


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), torch_internals.version_of(tensor)


def _unless_changed(saved: tuple[Tensor, int]) -> Tensor:
    """Autograd makes this check itself only where there are no hooks."""
    if torch_internals.version_of(saved[0]) != saved[1]:
        raise RuntimeError("An argument of a recomputed block has been modified by an inplace operation.")
    return saved[0]
