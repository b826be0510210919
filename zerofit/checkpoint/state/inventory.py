"""What a model's state_dict holds, sorted by how each entry is stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.checkpoint.format.manifest import REPLACED, HuggingFace, Kind, ModelEntry
from zerofit.checkpoint.format.tensor_file import Spec, bytes_of, dtype_name
from zerofit.device import dense
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.storage.flat import Flat


@dataclass(eq=False)
class Item:
    """A parameter or a buffer. One that is not `sharded` is replicated on every rank."""

    tensor: Tensor
    kind: Kind
    spec: Spec
    sharded: bool
    names: list[str] = field(default_factory=list)
    is_packed: bool = False
    """A part of a quantised weight, which no export may cast."""

    @property
    def key(self) -> str:
        return f"model/{self.names[0]}"


def portable(name: str) -> str:
    """The same with and without torch.compile's wrapper."""
    return name.replace("_orig_mod.", "")


def checksum_of(tensor: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(bytes_of(dense(tensor.detach().cpu())))


class Inventory:
    def __init__(self, state: ShardedState) -> None:
        self._table = table = state.table
        self._world = state.mesh.everyone.link
        self.items: dict[Tensor, Item] = {}
        self.extra: dict[str, Any] = {}
        """By the model's own names: extra state, and what only `load_state_dict` knows how to put back."""
        buffers = set(table.module.buffers())
        for name, value in table.module.state_dict(keep_vars=True).items():
            parts: dict[str, Tensor] = {}
            if isinstance(value, Tensor) and (value in table or value in buffers):
                parts = self._parts_of(value)
            for suffix, part in parts.items():
                self._add(portable(name) + suffix, part, "buffer" if value in buffers else "frozen")
            if not parts:
                self.extra[name] = value
        taken = {*map(portable, self.extra), *(name for item in self.items.values() for name in item.names)}
        for parameter, ref in table.refs.items():
            if parameter not in self.items:  # a hook hides it from the state_dict, or the script has taken it out
                name = portable(ref.name)
                self._add(REPLACED + name if name in taken else name, parameter, "frozen")

    def _parts_of(self, tensor: Tensor) -> dict[str, Tensor]:
        if tensor in self._table.refs:
            return {"": tensor}
        parts = torch_internals.plain_parts(tensor)
        # `model.to()` gives a wrapper other objects for the same parts.
        return dict(zip(parts, self._table.packed.get(tensor, parts.values()), strict=True))

    def _add(self, name: str, tensor: Tensor, kind: Kind) -> None:
        if tensor not in self.items:
            self.items[tensor] = self._item(tensor, kind)
        self.items[tensor].names.append(name)

    def _item(self, tensor: Tensor, kind: Kind) -> Item:
        if not (ref := self._table.refs.get(tensor)):
            return Item(tensor, kind, Spec(tensor.dtype, list(tensor.shape)), sharded=False)
        split = ref.flat.splits[ref.position]
        spec = Spec(ref.flat.master.dtype, list(split.shape if split else tensor.shape))
        trains = ref.flat.plan.trainable or tensor.requires_grad
        return Item(
            tensor, "trainable" if trains else kind, spec, sharded=True, is_packed=ref.flat.plan.form == "packed"
        )

    def entries(self) -> dict[str, ModelEntry]:
        tensors = ((name, item) for item in self.items.values() for name in item.names)
        entries = {name: ModelEntry(kind=item.kind, tensor=item.key) for name, item in tensors}
        return entries | {portable(name): ModelEntry(kind="extra") for name in self.extra}

    def specs(self) -> dict[str, Spec]:
        """By name."""
        return {name: item.spec for item in self.items.values() for name in item.names}

    def shape_of(self, tensor: Tensor) -> Sequence[int]:
        """The full one, where tensor or expert parallelism has left a part of it."""
        return self.items[tensor].spec.shape if tensor in self.items else tensor.shape

    def name_of(self, parameter: Tensor) -> str:
        if parameter in self.items:
            return self.items[parameter].names[0]
        if parameter in self._table.packed:
            return self._table.ref_under(parameter).name.rpartition(".")[0]
        return self._table.unmanaged[parameter]

    def packed_items(self) -> list[list[Item]]:
        """For each quantised weight, those of its parts. The codes come first."""
        return [[self.items[part] for part in parts] for parts in self._table.packed.values()]

    def packed_names(self) -> list[str]:
        return [name for item in self.items.values() if item.is_packed for name in item.names]

    def keys_in(self, flat: Flat, keys: dict[Item, str]) -> dict[int, str]:
        """By position, for those of the flat's parameters that have a key."""
        items = enumerate(self.items[parameter] for parameter in flat.parameters)
        return {position: keys[item] for position, item in items if item in keys}

    def full_tensors(self, wanted: list[Item]) -> Iterator[tuple[Item, Tensor]]:
        """A collective. It gathers one flat at a time."""
        chosen = set(wanted)
        for flat in self._table.flats:
            if members := {at: item for at, p in enumerate(flat.parameters) if (item := self.items[p]) in chosen}:
                yield from ((members[position], full) for position, full in flat.full_tensors(flat.master, members))
        yield from ((item, item.tensor.detach()) for item in wanted if not item.sharded)

    def checksums(self, dtypes: dict[Item, torch.dtype]) -> dict[str, dict[str, Any]]:
        """A collective. This rank's share of the work: for some of the items, what identifies their full values."""
        world, found = self._world, {}
        for index, (item, values) in enumerate(self.full_tensors(list(dtypes))):
            if index % world.size == world.rank:
                checksum = checksum_of(values.to(dtypes[item]))
                found[item.key] = {"dtype": dtype_name(dtypes[item]), "shape": item.spec.shape, "checksum": checksum}
        return found


Describe = Callable[[nn.Module, Inventory], HuggingFace]
"""Gives what another library needs beside the weights, to open an export of this model."""
