"""Keeps weights out of the autograd graph."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.low_precision import wrappers
from zerofit.zero.params.unsharder import Unsharder
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.window import LastingView
from zerofit.zero.table import ParameterTable, ParamRef


@dataclass(slots=True)
class _SavedView(LastingView):
    """A view of weights, which is without memory while they are resharded."""

    version: int
    flat: Flat


class _SavedWeight(NamedTuple):
    """Where a weight lies, so that a view can be made again."""

    ref: ParamRef
    version: int
    is_cast: bool
    """A view of a converted copy of the parameter, as autocast makes, and not of the parameter."""
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]


class _SavedWrapper(NamedTuple):
    """A tensor subclass around weights, such as a quantised weight or its transpose."""

    outline: wrappers.Outline
    weights: "dict[str, _Saved]"
    others: dict[str, Any]


_Saved = _SavedView | _SavedWeight | _SavedWrapper

_SavedHere = tuple[Tensor, int]
"""An activation with its version. A plain tuple, since a step makes thousands."""


@dataclass
class _SavedCast:
    """A converted copy of a weight. It is kept, unless it turns out to be autocast's."""

    saved: _SavedHere | _SavedWeight


class _Cast(NamedTuple):
    saved: _SavedCast
    copy: Tensor
    """What the saved tensor views."""
    note: _SavedWeight
    """What can replace it."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.casts: list[_Cast] = []
        """Those of the running unit."""


class SavedWeights:
    """Owns the saved-tensor hooks that are active while a unit runs. A weight that autograd saves is packed so that
    the graph does not retain its unit, which is unsharded again when backward unpacks it.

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
        self._refs = {id(parameter): ref for parameter, ref in table.refs.items() if parameter not in table.persistent}
        self._refs_of = {flat: [table.refs[parameter] for parameter in flat.parameters] for flat in table.flats}
        self._has_met_autocast = False
        """Until then, no activation needs to be asked whether it is a weight's copy."""
        self._of_thread = _OfThread()

    def are_watched(self) -> bool:
        hooks = torch_internals.innermost_saved_tensor_hooks()
        return hooks is not None and getattr(hooks[0], "watcher", None) is self

    def has_other_hooks(self) -> bool:
        return torch_internals.innermost_saved_tensor_hooks() is not None and not self.are_watched()

    def note_autocast(self) -> None:
        """When a unit begins to run."""
        self._has_met_autocast = self._has_met_autocast or torch_internals.is_autocast_on()

    @contextmanager
    def watching(self) -> Iterator[None]:
        self.note_autocast()
        if self.are_watched() or not torch_internals.saved_tensor_hooks_allowed():
            yield
            return
        casts = self._of_thread.casts  # this thread's, although a double backward packs on autograd's
        # Only the innermost hooks apply, so those of a checkpoint around this must get all that is not a weight.
        others = torch_internals.innermost_saved_tensor_hooks()
        pack, unpack = self._hooks_before(*others) if others else self._only_hooks(casts)
        vars(pack).update(watcher=self, are_only_hooks=not others)
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            casts.clear()

    def _only_hooks(self, casts: list[_Cast]) -> torch_internals.SavedTensorHooks:
        unsharded, storage_id, version_of = (
            self._unsharder.by_storage,
            torch_internals.storage_id,
            torch_internals.version_of,
        )

        # These two run for every activation, so the way for those is kept short.
        def pack(tensor: Tensor) -> Any:
            if (type(tensor) is not Tensor or storage_id(tensor) in unsharded) and (weight := self._pack(tensor)):
                return weight
            # Detached, because an output that refers to itself through its own node is never freed.
            kept = tensor.detach(), version_of(tensor)
            if self._has_met_autocast and (note := self._note_cast(tensor)):
                casts.append(_Cast(cast := _SavedCast(kept), torch_internals.base_of(tensor), note))
                return cast
            return kept

        def unpack(saved: Any) -> Tensor:
            if type(saved) is not tuple:
                return unpack(saved.saved) if type(saved) is _SavedCast else self._unpack(saved)
            tensor: Tensor = saved[0]
            if version_of(tensor) != saved[1]:  # autograd makes this check itself only where there are no hooks
                raise RuntimeError(
                    "A tensor that backward needs has been modified by an inplace operation: "
                    f"{tensor.dtype} of shape {tuple(tensor.shape)}. Clone it before you change it."
                )
            return tensor

        return pack, unpack

    def _hooks_before(
        self, pack_other: Callable[[Tensor], Any], unpack_other: Callable[[Any], Tensor]
    ) -> torch_internals.SavedTensorHooks:
        unsharded, storage_id = self._unsharder.by_storage, torch_internals.storage_id

        def pack(tensor: Tensor) -> Any:
            may_be_weight = type(tensor) is not Tensor or storage_id(tensor) in unsharded
            return (may_be_weight and self._pack(tensor)) or (pack_other(tensor),)

        def unpack(saved: Any) -> Tensor:
            return unpack_other(saved[0]) if type(saved) is tuple else self._unpack(saved)

        return pack, unpack

    def drop_autocast_copies(self) -> None:
        """When a unit has run. Its cache and the graph would otherwise keep a copy of every unit's weights.

        Only autocast's copies can be made again: the model may have edited one of its own, and through `.data` that
        leaves no trace. They are those that lose a holder with the cache.
        """
        if not self._has_met_autocast:
            return
        casts = self._of_thread.casts.copy()
        self._of_thread.casts.clear()
        holders = [torch_internals.holders_of(copy) for _, copy, _ in casts]
        torch.clear_autocast_cache()
        were_cached = [torch_internals.holders_of(copy) < n for (_, copy, _), n in zip(casts, holders, strict=True)]
        for (cast, _, note), was_cached in zip(casts, were_cached, strict=True):
            if was_cached:
                cast.saved = note

    def _pack(self, tensor: Tensor) -> _Saved | None:
        if type(tensor) is Tensor or type(tensor) is nn.Parameter:
            flat = self._unsharder.by_storage.get(torch_internals.storage_id(tensor))
            if flat and (ticket := flat.window.ticket):
                return _SavedView(tensor.detach(), ticket, torch_internals.version_of(tensor), flat)
        elif wrappers.is_wrapper(tensor):
            outline, inner = wrappers.take_apart(tensor)
            weights = {
                k: weight for k, each in inner.items() if isinstance(each, Tensor) and (weight := self._pack(each))
            }
            others = {name: each for name, each in inner.items() if name not in weights}
            return _SavedWrapper(outline, weights, others) if weights else None
        return self._note(tensor)

    def _unpack(self, saved: _Saved) -> Tensor:
        """Autograd's copy of the result retains the unit for as long as it lives."""
        if isinstance(saved, _SavedWrapper):
            return saved.outline.around(saved.others | {k: self._unpack(each) for k, each in saved.weights.items()})
        with self._lock:
            self._ensure_call()
            if not isinstance(saved, _SavedView):
                return self._view_again(saved)
            if saved.flat.full is None:
                self._unsharder.ensure_unsharded(self._refs_of[saved.flat][0].unit)
            if torch_internals.version_of(saved.tensor) != saved.version:
                _refuse_modified(self._ref_under(saved.tensor, saved.flat))
            return saved.tensor

    def _ref_under(self, view: Tensor, flat: Flat) -> ParamRef:
        offset = int(view.storage_offset()) * view.element_size() // flat.plan.dtype.itemsize
        return self._refs_of[flat][flat.layout.position_at(offset)]

    def _note(self, tensor: Tensor) -> _SavedWeight | None:
        """None for a tensor that is neither a weight nor a view of one."""
        with torch_internals.unguarded():
            if ref := self._refs.get(id(tensor)):
                # From the layout, since the unit is still sharded if a custom Function never read the parameter.
                _, flat, position = ref
                geometry = flat.layout.offsets[position], flat.shapes[position], flat.strides[position]
                return _SavedWeight(ref, torch_internals.version_of(tensor), False, tensor.dtype, *geometry)
            viewed = self._unsharder.by_storage.get(torch_internals.storage_id(tensor))
            return _note_view(tensor, self._ref_under(tensor, viewed), is_cast=False) if viewed else None

    def _note_cast(self, tensor: Tensor) -> _SavedWeight | None:
        with torch_internals.unguarded():
            base = torch_internals.base_of(tensor)
            node = base.grad_fn
            if node is None or node.name() != "ToCopyBackward0" or torch_internals.version_of(base):
                return None
            source: Any = getattr(node.next_functions[0][0], "variable", None)
            if not (ref := self._refs.get(id(source))):
                return None
            can_be_made_again = base.device == source.device and base.is_contiguous() and base.dtype == tensor.dtype
            return _note_view(tensor, ref, is_cast=True) if can_be_made_again else None

    def _view_again(self, saved: _SavedWeight) -> Tensor:
        unit, flat, position = saved.ref
        self._unsharder.ensure_unsharded(unit)
        assert flat.full is not None
        with torch_internals.unguarded():
            if torch_internals.version_of(saved.ref.parameter) != saved.version:
                _refuse_modified(saved.ref)
        memory = flat.view(flat.full, position).to(saved.dtype, copy=True) if saved.is_cast else flat.full
        view = memory.new_empty(0, dtype=saved.dtype)
        return view.set_(memory.untyped_storage(), saved.offset, saved.shape, saved.strides)


def _refuse_modified(ref: ParamRef) -> NoReturn:
    raise ZerofitError(
        f"{ref.name} was modified by an inplace operation, such as engine.step(), between "
        "a forward pass and its backward. Run the backward first, or the forward again."
    )


def _note_view(view: Tensor, ref: ParamRef, *, is_cast: bool) -> _SavedWeight | None:
    if view.is_conj() or view.is_neg():
        return None
    version = torch_internals.version_of(ref.parameter)
    return _SavedWeight(ref, version, is_cast, view.dtype, int(view.storage_offset()), view.shape, view.stride())
