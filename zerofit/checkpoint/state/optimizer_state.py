"""The optimizer's state for each parameter, by name, so that it can move between ranks and tiers."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zerofit.checkpoint.format.encoding import decode
from zerofit.checkpoint.io.contents import Contents
from zerofit.checkpoint.io.reader import Reader
from zerofit.checkpoint.state.inventory import Inventory
from zerofit.optim.kinds import Reach
from zerofit.torch_internals import tree_map
from zerofit.zero.model import ShardedModel
from zerofit.zero.state.windows import Array, Run
from zerofit.zero.step.updater import Updater
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored


def _holdings(model: ShardedModel, updater: Updater) -> Iterator[tuple[Optimizer, Tensor, Flat, int, bool]]:
    """The parameters whose state this rank has, each with whether that is cut into fragments."""
    for optimizer, reach in updater.reaches.items():
        for parameter in (p for group in optimizer.param_groups for p in group["params"] if p in model.places):
            _, flat, position = model.places[parameter]
            if flat.plan.trainable and updater.holds_state(flat, position, reach):
                yield optimizer, parameter, flat, position, reach is Reach.ELEMENT


def add_state(contents: Contents, model: ShardedModel, updater: Updater, inventory: Inventory) -> dict[str, Any]:
    """Gives the manifest's description of what this rank has."""
    described: dict[str, Any] = {}
    in_stores: dict[tuple[Flat, Store], dict[int, str]] = {}
    for optimizer, parameter, flat, position, in_fragments in _holdings(model, updater):
        name, state = inventory.name_of(parameter), optimizer.state.get(parameter)
        if not state or not flat.is_original:
            continue
        if not in_fragments:
            described[name] = contents.encode(dict(state), f"the optimizer's state of {name}")
            continue
        if not (mine := flat.layout.fragment(position, flat.shard)):
            continue
        entry = described[name] = {}
        for kind, value in state.items():
            key = f"optimizer/{kind}/{name}"
            entry[kind] = {"$tensor": key}
            if isinstance(value, Stored):
                in_stores.setdefault((flat, value.store), {})[position] = key
            elif isinstance(value, Tensor) and value.dim():
                span = mine.in_parameter if flat.owned != flat.shard else slice(0, value.numel())
                run = Run(flat.key_of(position, key), tuple(parameter.shape), mine.in_parameter.start, span)
                contents.add(Array(model.tiers.on_device(value), [run]))
            else:
                entry[kind] = contents.encode(value, f"the optimizer's {kind} of {name}")
    for (flat, store), keys in in_stores.items():
        contents.add(Array.of_flat(flat, store, keys))
    return described


class SavedState:
    def __init__(self, reader: Reader, model: ShardedModel, updater: Updater, names: dict[Tensor, str]) -> None:
        """`names` are the checkpoint's for the model's parameters."""
        assert reader.manifest.optimizer
        self._reader, self._model, self._updater = reader, model, updater
        saved = reader.manifest.optimizer.state
        self._holdings = [(*each, saved.get(names[each[1]], {})) for each in _holdings(model, updater)]
        # Ranks that replicate the state fill it together, so all need the same stores in the same order.
        self._fragments: dict[Flat, dict[str, dict[int, str]]] = {}
        for _, _, flat, position, in_fragments, entry in self._holdings:
            for kind, value in entry.items() if in_fragments else ():
                if isinstance(value, dict) and "$tensor" in value:
                    self._fragments.setdefault(flat, {}).setdefault(kind, {})[position] = value["$tensor"]

    def verify(self) -> None:
        for *_, in_fragments, entry in self._holdings:
            decode(entry, self._reader.entry if in_fragments else self._reader.verify)
        for flat, kinds in self._fragments.items():
            for run in (run for keys in kinds.values() for run in Array.of_flat(flat, flat.master, keys).runs):
                self._reader.verify(run.key, run.start, run.stop)

    def load(self, fill: Callable[[Array], None]) -> list[tuple[Flat, Store]]:
        """Gives the stores that it filled with this rank's shard."""
        updater = self._updater
        homes = {
            parameter: {kind: value for kind, value in state.items() if isinstance(value, Stored)}
            for optimizer in updater.reaches
            for parameter, state in optimizer.state.items()
            if isinstance(parameter, Tensor)
        }
        for optimizer in updater.reaches:
            for parameter in homes:
                optimizer.state.pop(parameter, None)
        stores = {}
        for flat, kinds in self._fragments.items():
            for kind, keys in kinds.items():
                stores[flat, kind] = updater.new_state_store(flat, kind)
                fill(Array.of_flat(flat, stores[flat, kind], keys))
        for optimizer, parameter, flat, position, in_fragments, entry in self._holdings:
            if not entry:
                continue
            state = decode(entry, str if in_fragments else self._reader.tensor)
            for kind, value in state.items():
                if position in self._fragments.get(flat, {}).get(kind, ()):
                    state[kind] = updater.state_in(stores[flat, kind], flat, position)
                elif not _stays_on_host(optimizer, kind):
                    state[kind] = tree_map(lambda x: x.to(updater.whole.device) if isinstance(x, Tensor) else x, value)
            if not in_fragments:
                updater.whole.put_away(state, homes.get(parameter, {}))
            optimizer.state[parameter] = state
        return [(flat, store) for (flat, _), store in stores.items()]


def _stays_on_host(optimizer: Optimizer, kind: str) -> bool:
    if kind == "step":
        return not optimizer.defaults.get("capturable")
    return bool(optimizer.defaults.get("preconditioners_on_host")) and kind.startswith(("left.", "right."))
