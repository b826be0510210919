"""Keeps weights out of the autograd graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.params.unsharder import Unsharder
from zerofit.zero.table import ParameterTable, ParamRef


class _SavedWeight(NamedTuple):
    ref: ParamRef
    version: int
    is_cast: bool
    """A view of a converted copy of the parameter, as autocast makes, and not of the parameter."""
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class _SavedHere(NamedTuple):
    tensor: Tensor
    version: int


@dataclass
class _SavedCast:
    """A converted copy of a weight. It is kept, unless it turns out to be autocast's."""

    saved: _SavedHere | _SavedWeight


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.casts: list[tuple[_SavedCast, Tensor, _SavedWeight]] = []
        """Those of the running unit, each with the copy that it views and the note that can replace it."""


class SavedWeights:
    """Owns the saved-tensor hooks that are active while a unit runs. A weight that autograd saves becomes a note of
    where it lies, so the graph does not retain the unit, and is unsharded again when backward unpacks it.

    This, and not any hook on a module, is what makes backward read the right values.
    """

    def __init__(
        self,
        unsharder: Unsharder,
        table: ParameterTable,
        ensure_call: Callable[[], None],
        lock: AbstractContextManager[Any],
    ) -> None:
        self._unsharder, self._ensure_call, self._lock = unsharder, ensure_call, lock
        self._refs = {parameter: ref for parameter, ref in table.refs.items() if parameter not in table.persistent}
        self._of_thread = _OfThread()

    def are_watched(self) -> bool:
        hooks = torch_internals.innermost_saved_tensor_hooks()
        return hooks is not None and getattr(hooks[0], "watcher", None) is self

    def has_other_hooks(self) -> bool:
        return torch_internals.innermost_saved_tensor_hooks() is not None and not self.are_watched()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.are_watched() or not torch_internals.saved_tensor_hooks_allowed():
            yield
            return
        # Only the innermost hooks apply, so those of a checkpoint around this must get all that is not a weight.
        pack_other, unpack_other = torch_internals.innermost_saved_tensor_hooks() or (_keep, _give_back)

        casts = self._of_thread.casts  # this thread's, although a double backward packs on autograd's

        def pack(tensor: Tensor) -> Any:
            note = self._note(tensor)
            if note and not note.is_cast:
                return note
            if note and pack_other is _keep:
                cast = _SavedCast(_keep(tensor))
                casts.append((cast, torch_internals.base_of(tensor), note))
                return cast
            return (pack_other(tensor),)

        def unpack(saved: Any) -> Tensor:
            if isinstance(saved, _SavedCast):
                saved = saved.saved if isinstance(saved.saved, _SavedWeight) else (saved.saved,)
            if not isinstance(saved, _SavedWeight):
                return unpack_other(saved[0])
            with self._lock:
                return self._weight(saved)

        vars(pack)["watcher"] = self
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            casts.clear()

    def drop_autocast_copies(self) -> None:
        """When a unit has run. Its cache and the graph would otherwise keep a copy of every unit's weights.

        Only autocast's copies can be made again: the model may have edited one of its own, and through `.data` that
        leaves no trace. They are those that lose a holder with the cache.
        """
        casts = self._of_thread.casts.copy()
        self._of_thread.casts.clear()
        holders = [torch_internals.holders_of(copy) for _, copy, _ in casts]
        torch.clear_autocast_cache()
        were_cached = [torch_internals.holders_of(copy) < n for (_, copy, _), n in zip(casts, holders, strict=True)]
        for (cast, _, note), was_cached in zip(casts, were_cached, strict=True):
            if was_cached:
                cast.saved = note

    def _note(self, tensor: Tensor) -> _SavedWeight | None:
        """None for a tensor that is no weight."""
        with torch_internals.unguarded():
            if ref := self._refs.get(tensor):
                # From the layout, since the unit is still sharded if a custom Function never read the parameter.
                flat, position = ref.flat, ref.position
                geometry = flat.layout.offsets[position], flat.shapes[position], flat.strides[position]
                return _SavedWeight(ref, torch_internals.version_of(tensor), False, tensor.dtype, *geometry)
            viewed = self._parameter_viewed_by(tensor)
            ref = viewed or self._source_of_cast(tensor)
            if ref is None or tensor.is_conj() or tensor.is_neg():
                return None
            geometry = int(tensor.storage_offset()), tensor.shape, tensor.stride()
            return _SavedWeight(ref, torch_internals.version_of(ref.parameter), not viewed, tensor.dtype, *geometry)

    def _parameter_viewed_by(self, tensor: Tensor) -> ParamRef | None:
        if not (found := self._unsharder.flat_viewed_by(tensor)):
            return None
        unit, flat = found
        offset = int(tensor.storage_offset()) * tensor.element_size() // flat.plan.dtype.itemsize
        return ParamRef(unit, flat, flat.layout.position_at(offset))

    def _source_of_cast(self, tensor: Tensor) -> ParamRef | None:
        base = torch_internals.base_of(tensor)
        node = base.grad_fn
        if node is None or node.name() != "ToCopyBackward0" or torch_internals.version_of(base):
            return None
        source: Any = getattr(node.next_functions[0][0], "variable", None)
        if source not in self._refs:
            return None
        can_be_made_again = base.device == source.device and base.is_contiguous() and base.dtype == tensor.dtype
        return self._refs[source] if can_be_made_again else None

    def _weight(self, saved: _SavedWeight) -> Tensor:
        unit, flat, position = saved.ref
        self._ensure_call()
        self._unsharder.ensure_unsharded(unit)
        assert flat.full is not None
        with torch_internals.unguarded():
            if torch_internals.version_of(saved.ref.parameter) != saved.version:
                raise ZerofitError(
                    f"{saved.ref.name} was modified by an inplace operation, such as engine.step(), between "
                    "a forward pass and its backward. Run the backward first, or the forward again."
                )
        memory = flat.view(flat.full, position).to(saved.dtype, copy=True) if saved.is_cast else flat.full
        # This view retains the unit for as long as it lives.
        view = memory.new_empty(0, dtype=saved.dtype)
        return view.set_(memory.untyped_storage(), saved.offset, saved.shape, saved.strides)


def _keep(tensor: Tensor) -> _SavedHere:
    # Detached, because an output that refers to itself through its own node is never freed.
    return _SavedHere(tensor.detach(), torch_internals.version_of(tensor))


def _give_back(saved: _SavedHere) -> Tensor:
    # Autograd makes this check itself only where there are no hooks.
    if torch_internals.version_of(saved.tensor) != saved.version:
        raise RuntimeError(
            "A tensor that backward needs has been modified by an inplace operation: "
            f"{saved.tensor.dtype} of shape {tuple(saved.tensor.shape)}. Clone it before you change it."
        )
    return saved.tensor
