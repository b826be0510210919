"""The optimizer's state for each parameter, by name, so that it can move between ranks and tiers."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from zerofit.checkpoint.format.encoding import decode
from zerofit.checkpoint.io.contents import Contents
from zerofit.checkpoint.io.reader import Reader
from zerofit.checkpoint.state.inventory import Inventory
from zerofit.zero.state.windows import Extent, KeyedStore, key_of_part
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored, Tiers


def add_state(contents: Contents, state: OptimizerState, inventory: Inventory, tiers: Tiers) -> dict[str, Any]:
    """Gives the manifest's description of what this rank has."""
    described: dict[str, Any] = {}
    in_stores: dict[tuple[Flat, Store], dict[int, str]] = {}
    for optimizer, ref, in_fragments in state.holdings():
        _, flat, position = ref
        name, entries = inventory.name_of(ref.parameter), optimizer.state.get(ref.parameter)
        if not entries or not flat.is_original:
            continue
        if not in_fragments and (split := flat.splits[position]):  # Muon's momentum, for this rank's experts
            described[name] = {kind: {"$tensor": f"optimizer/{kind}/{name}"} for kind in entries}
            for kind, value in entries.items():
                contents.add_tensor(split.key_of(f"optimizer/{kind}/{name}"), value)
            continue
        if not in_fragments:
            described[name] = contents.encode(dict(entries), f"the optimizer's state of {name}", type(optimizer))
            continue
        if not (mine := flat.layout.fragment(position, flat.shard)):
            continue
        described[name] = {}
        for kind, value in entries.items():
            key = f"optimizer/{kind}/{name}"
            described[name][kind] = {"$tensor": key}
            if isinstance(value, Stored):
                in_stores.setdefault((flat, value.store), {})[position] = key
            elif isinstance(value, Tensor) and value.dim():
                # At stage 0 the entry covers all of the parameter, and each rank still saves only its fragment.
                span = mine.in_parameter if flat.master.is_replicated else slice(0, value.numel())
                shape, start = tuple(flat.shapes[position]), mine.in_parameter.start
                extent = Extent(key_of_part(flat, position, key), shape, start, span)
                contents.add(KeyedStore(tiers.on_device(value), [extent]))
            else:
                described[name][kind] = contents.encode(value, f"the optimizer's {kind} of {name}")
    for (flat, store), keys in in_stores.items():
        contents.add(KeyedStore.of_array(flat, flat.array(store), keys))
    return described


class SavedState:
    """What a checkpoint has of the state that this rank holds."""

    def __init__(self, reader: Reader, state: OptimizerState, names: dict[Tensor, str]) -> None:
        """`names` are the checkpoint's for the model's parameters."""
        assert reader.manifest.optimizer
        self._reader, self._state = reader, state
        saved = reader.manifest.optimizer.state
        self._saved = [(holding, saved.get(names[holding.ref.parameter], {})) for holding in state.holdings()]
        # Ranks that replicate the state fill it together, so all need the same arrays in the same order.
        self._keys: dict[tuple[Flat, str], dict[int, str]] = {}
        for (_, ref, in_fragments), entries in self._saved:
            for kind, value in entries.items():
                if in_fragments and isinstance(value, dict) and "$tensor" in value:
                    self._keys.setdefault((ref.flat, kind), {})[ref.position] = value["$tensor"]

    def verify(self) -> None:
        for (optimizer, ref, in_fragments), entries in self._saved:
            verify = functools.partial(self._reader.verify_part, ref.flat.splits[ref.position])
            decode(entries, self._reader.entry if in_fragments else verify, type(optimizer))
        for (flat, _), keys in self._keys.items():
            self._reader.verify_extents(KeyedStore.of_array(flat, flat.master, keys).extents)

    def load(self, fill: Callable[[KeyedStore], None], roundings: int) -> list[ShardedArray]:
        """Gives the arrays that it filled with this rank's shard."""
        state = self._state
        state.roundings, state.changes = roundings, state.changes + 1
        homes = {
            parameter: {kind: value for kind, value in entries.items() if isinstance(value, Stored)}
            for optimizer in state.reaches
            for parameter, entries in optimizer.state.items()
            if isinstance(parameter, Tensor)
        }
        state.forget(homes)
        arrays = {}
        for (flat, kind), keys in self._keys.items():
            arrays[flat, kind] = flat.array(state.store_for(flat, kind))
            fill(KeyedStore.of_array(flat, arrays[flat, kind], keys))
        for (optimizer, ref, in_fragments), encoded in self._saved:
            if not encoded:
                continue
            read = functools.partial(self._reader.part, ref.flat.splits[ref.position])
            entries = decode(encoded, str if in_fragments else read, type(optimizer))
            for kind, value in entries.items():
                if ref.position in self._keys.get((ref.flat, kind), ()):
                    entries[kind] = state.entry_in(arrays[ref.flat, kind].store, ref.flat, ref.position)
                else:
                    entries[kind] = state.placed(optimizer, kind, value)
            if not in_fragments:
                state.put_away(entries, homes.get(ref.parameter, {}))
            optimizer.state[ref.parameter] = entries
        return list(arrays.values())
