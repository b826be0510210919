"""Gives a model its values one unit at a time: from a weights file, or, on the meta device, from its own init code.

Only the first rank of a unit's pipeline stage makes the values, from rank 0's seed, and the flats broadcast them. So
they cannot depend on the ranks. Stored experts are the exception: each rank of that rank's group reads its own.
"""

import copy
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from zerofit.config.mesh import EXPERT_AXES
from zerofit.errors import ZerofitError, some_of
from zerofit.low_precision import packed
from zerofit.zero.plan.split import Split


def _tensors_of(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _unset(like: Tensor, device: torch.device) -> Tensor:
    """Filled with what no initialisation writes."""
    inexact = like.is_floating_point() or like.is_complex()
    mark = torch.nan if inexact else 0x5A  # as a bool's byte, this is neither 0 nor 1
    raw = torch.full(like.shape, mark, dtype=torch.uint8 if like.dtype is torch.bool else like.dtype, device=device)
    return raw.view(like.dtype)


def _is_set(tensor: Tensor) -> bool:
    if tensor.is_meta:
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return not tensor.isnan().any()
    raw = tensor.view(torch.uint8) if tensor.dtype is torch.bool else tensor
    return not tensor.numel() or bool(raw.ne(0x5A).any())


class StoredValues(Protocol):
    """The values that a weights file has for a model's tensors."""

    @property
    def tensors(self) -> Collection[Tensor]:
        """Any other tensor keeps its values, or on the meta device is initialised."""

    @property
    def notices(self) -> Sequence[str]: ...

    def read(self, tensors: Sequence[Tensor]) -> dict[Tensor, Tensor]:
        """In any type, on the CPU. It reads little more than these need, and holds on to none of them."""

    def read_part(self, tensor: Tensor, split: Split) -> Tensor:
        """The same for this rank's part of a tensor that is cut along its first dimension."""

    def finish(self) -> None:
        """On every rank, once the model has its values."""


class ModelLibrary(Protocol):
    """The conventions of the library that a model comes from."""

    def initialise(self, module: nn.Module, enclosing: Sequence[nn.Module]) -> None:
        """Run the library's own init code for a module, if it has any. `enclosing` goes from it up to the model."""


class InitialValues:
    """Making one checks what can be checked, and changes nothing. build.py then asks it for each unit's values."""

    def __init__(
        self, model: nn.Module, stored: StoredValues | None, device: torch.device, library: ModelLibrary, seed: int
    ) -> None:
        self._model, self._device, self._library, self._seed = model, device, library, seed
        self._names: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in _tensors_of(model):
            self._names[tensor].append(name)
        self._stored = stored
        self._to_read = set(self._stored.tensors if self._stored else ())
        self.notices = list(self._stored.notices if self._stored else ())
        self._to_initialise = {tensor for tensor in self._names if tensor.is_meta and tensor not in self._to_read}
        # Init code runs on this copy, where all but one unit stays on the meta device and so costs nothing.
        self._template = model
        if self._to_initialise:
            parts = [part for weight in model.parameters() for part in packed.parts_of(weight).values()]
            self._template = copy.deepcopy(
                model, {id(tensor): self._on_meta(tensor) for tensor in (*parts, *self._names)}
            )

    @property
    def has_work(self) -> bool:
        return bool(self._to_read or self._to_initialise)

    @staticmethod
    def _on_meta(tensor: Tensor) -> Tensor:
        if packed.parts_of(tensor):  # a parent's init code may draw values for it
            return nn.Parameter(torch.empty(packed.shape_of(tensor), device="meta"), requires_grad=False)
        meta = torch.empty_like(tensor, device="meta")
        return nn.Parameter(meta, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else meta

    def leave_the_meta_device(self) -> None:
        """Each meta parameter becomes a real one, with no memory yet. It keeps its identity, so ties hold."""
        # A recurrent layer watches its weights through weak references, and a tensor that has any cannot be swapped.
        recurrent: list[Any] = [module for module in self._model.modules() if isinstance(module, nn.RNNBase)]
        for layer in recurrent:
            layer._flat_weight_refs = []
        for tensor in [tensor for tensor in self._names if tensor.is_meta and isinstance(tensor, nn.Parameter)]:
            blank = nn.Parameter(
                torch.zeros((), dtype=tensor.dtype, device=self._device).expand(tensor.shape), tensor.requires_grad
            )
            vars(blank).update(vars(tensor))
            torch.utils.swap_tensors(tensor, blank)
        for layer in recurrent:
            layer._flat_weight_refs = [None if each is None else weakref.ref(each) for each in layer._flat_weights]

    def values_for(self, tensors: Iterable[Tensor], *, makes: Callable[[Tensor], bool]) -> dict[Tensor, Tensor]:
        """For those of the tensors that need values. This rank gets zeros for those that another makes."""
        needy = [tensor for tensor in tensors if tensor in self._to_read or tensor in self._to_initialise]
        values = {t: torch.zeros((), dtype=t.dtype, device=self._device).expand(t.shape) for t in needy}
        if self._stored and (own := [tensor for tensor in needy if tensor in self._to_read and makes(tensor)]):
            values |= self._stored.read(own)
        rest = [tensor for tensor in needy if tensor in self._to_initialise]
        if any(map(makes, rest)):  # all together, since the seeds go by the first name
            values |= self._initialise(rest)
        return values

    def parts_for(self, splits: Mapping[Tensor, Split], *, reads_them: bool) -> dict[Tensor, Tensor]:
        """For those of the stacks of experts that are stored. A rank that does not read them gets zeros."""
        parts = {}
        for tensor, split in splits.items():
            if self._stored and tensor in self._to_read and split.axes == EXPERT_AXES:
                zeros = torch.zeros((), dtype=tensor.dtype, device=self._device).expand(split.own_shape)
                parts[tensor] = self._stored.read_part(tensor, split) if reads_them else zeros
        return parts

    @torch.no_grad()
    def _initialise(self, tensors: list[Tensor]) -> dict[Tensor, Tensor]:
        # A tied tensor is real under its first name only, so that, as in `__init__`, its first owner sets it.
        names = {tensor: self._names[tensor][0] for tensor in tensors}
        homes = {
            tensor: (self._template.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2])
            for tensor, name in names.items()
        }
        on_meta = {tensor: getattr(*home) for tensor, home in homes.items()}
        for tensor, home in homes.items():
            blank = _unset(tensor, self._device)
            setattr(*home, nn.Parameter(blank, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else blank)
        # A parent's init code may set its children's weights, so it runs too, after theirs.
        paths = {".".join(name.split(".")[:depth]) for name in names.values() for depth in range(name.count(".") + 1)}
        deepest_first = sorted(paths, key=lambda path: (-len(path.split(".")) if path else 0, path))
        # The library's own code first. Only if that leaves something unset, each module's reset_parameters() too.
        for resetting in (False, True):
            for path in deepest_first:
                self._run_init_code(path, min(names.values()), resetting)
            if resetting and _NOT_REPLAYED not in self.notices:
                self.notices.append(_NOT_REPLAYED)
            unset = [tensor for tensor in tensors if not _is_set(getattr(*homes[tensor]))]
            if not unset:
                break
        if unset:
            raise ZerofitError(
                f"Nothing gives values to {some_of([names[tensor] for tensor in unset])}, on the meta device. Set "
                "them in a reset_parameters() of their module, make them with an explicit device, or pass `weights=`."
            )
        values = {tensor: getattr(*home).detach() for tensor, home in homes.items()}
        for tensor, home in homes.items():
            setattr(*home, on_meta[tensor])
        return values

    def _run_init_code(self, path: str, unit: str, resetting: bool) -> None:
        module, parts = self._template.get_submodule(path), path.split(".") if path else []
        enclosing = [self._template.get_submodule(".".join(parts[:depth])) for depth in range(len(parts), -1, -1)]
        reset = getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)
        on_gpu = self._device.type == "cuda"
        with torch.random.fork_rng([self._device] if on_gpu else []), self._device:
            # A parent's code runs once for each unit, and must not draw the same numbers for all of them.
            seed = zlib.crc32(f"{self._seed} {path} {unit}".encode())
            torch.default_generator.manual_seed(seed)
            if on_gpu:
                torch.cuda.manual_seed(seed)
            if resetting and reset:
                reset()
            self._library.initialise(module, enclosing)

    def fill_the_rest(self, parameters: Iterable[Tensor], *, makes_them: bool) -> None:
        """The buffers, and those parameters that are in no flat."""
        for parameter, values in self.values_for(parameters, makes=lambda _: makes_them).items():
            parameter.data = values.to(self._device, parameter.dtype).contiguous()
        for buffer, values in self.values_for(self._model.buffers(), makes=lambda _: makes_them).items():
            real = values.to(self._device, buffer.dtype, copy=True).contiguous()
            for name in self._names[buffer]:
                path, _, attribute = name.rpartition(".")
                setattr(self._model.get_submodule(path), attribute, real)
        if self._stored:
            self._stored.finish()


_NOT_REPLAYED = (
    "the model is on the meta device, so its weights come from each module's reset_parameters(). "
    "Initialisation that is written in __init__ is not replayed."
)
