"""Keeps weights out of the autograd graph: a saved weight becomes a note of where it lies, and is gathered again
when backward asks for it. This, and not any hook on a module, is what makes backward read the right values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.params.unsharder import Residency
from zerofit.zero.storage.flat import Flat, Unit

Place = tuple[Unit, Flat, int]


class _SavedWeight(NamedTuple):
    place: Place
    version: int
    cast: bool  # a view of a converted copy of the parameter, as autocast makes, and not of the parameter
    dtype: torch.dtype
    geometry: tuple[int, torch.Size, tuple[int, ...]]


class _SavedHere(NamedTuple):
    tensor: Tensor
    version: int


class SavedWeights:
    def __init__(self, residency: Residency, places: dict[Tensor, Place], enter_backward: Callable[[], None]) -> None:
        self._residency, self._places, self._enter_backward = residency, places, enter_backward
        self._innermost: Callable[[Tensor], Any] | None = None

    def are_watched(self) -> bool:
        hooks = torch_internals.innermost_saved_tensor_hooks()
        return hooks is not None and hooks[0] is self._innermost

    def has_other_hooks(self) -> bool:
        return torch_internals.innermost_saved_tensor_hooks() is not None and not self.are_watched()

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self.are_watched() or not torch_internals.saved_tensor_hooks_allowed():
            yield
            return
        # Only the innermost hooks apply, so those of a checkpoint around this must get all that is not a weight.
        pack_other, unpack_other = torch_internals.innermost_saved_tensor_hooks() or (_keep, _give_back)

        def pack(tensor: Tensor) -> Any:
            return self._note(tensor) or (pack_other(tensor),)

        def unpack(saved: Any) -> Tensor:
            return self._weight(saved) if isinstance(saved, _SavedWeight) else unpack_other(saved[0])

        outer, self._innermost = self._innermost, pack
        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
                yield
        finally:
            self._innermost = outer

    def _note(self, tensor: Tensor) -> _SavedWeight | None:
        with torch_internals.unguarded():
            if place := self._places.get(tensor):  # it may be released, if a custom Function never read it
                return _saved(place, False, tensor.dtype, _geometry_of(place))
            place, cast = self._place_of_view(tensor), False
            if place is None:
                place, cast = self._source_of_cast(tensor), True
            if place is None or tensor.is_conj() or tensor.is_neg():
                return None
            return _saved(place, cast, tensor.dtype, (int(tensor.storage_offset()), tensor.shape, tensor.stride()))

    def _place_of_view(self, tensor: Tensor) -> Place | None:
        if found := self._residency.by_storage.get(torch_internals.storage_id(tensor)):
            unit, flat = found
            offset = int(tensor.storage_offset()) * tensor.element_size() // flat.plan.dtype.itemsize
            return unit, flat, flat.layout.position_at(offset)
        return None

    def _source_of_cast(self, tensor: Tensor) -> Place | None:
        base = torch_internals.base_of(tensor)
        node = base.grad_fn
        if node is None or node.name() != "ToCopyBackward0" or torch_internals.version_of(base):
            return None
        source: Any = getattr(node.next_functions[0][0], "variable", None)
        place = self._places.get(source)
        return (
            place
            if place and base.device == source.device and base.is_contiguous() and base.dtype == tensor.dtype
            else None
        )

    def _weight(self, saved: _SavedWeight) -> Tensor:
        unit, flat, position = saved.place
        self._enter_backward()
        self._residency.fetch(unit)
        assert flat.whole is not None
        with torch_internals.unguarded():
            if torch_internals.version_of(flat.parameters[position]) != saved.version:
                raise ZerofitError(
                    f"{flat.names[position]} was modified by an inplace operation, such as engine.step(), between "
                    "a forward pass and its backward. Run the backward first, or the forward again."
                )
        memory = flat.view(flat.whole, position).to(saved.dtype, copy=True) if saved.cast else flat.whole
        # The unit cannot be released while this view is alive.
        return memory.new_empty(0, dtype=saved.dtype).set_(memory.untyped_storage(), *saved.geometry)


def _geometry_of(place: Place) -> tuple[int, torch.Size, tuple[int, ...]]:
    _, flat, position = place
    return flat.layout.offsets[position], flat.shapes[position], flat.strides[position]


def _saved(place: Place, cast: bool, dtype: torch.dtype, geometry: Any) -> _SavedWeight:
    _, flat, position = place
    return _SavedWeight(place, torch_internals.version_of(flat.parameters[position]), cast, dtype, geometry)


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
