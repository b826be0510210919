"""The model's state_dict: which entries are weights, buffers or extra state, which are tied, and where each lies."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from zerofit.checkpoint.format.manifest import Kind, ModelEntry
from zerofit.checkpoint.importing.partitions import Flat, Joined, share_of
from zerofit.checkpoint.importing.source import Source
from zerofit.checkpoint.importing.torch_file import SavedTensor
from zerofit.checkpoint.state.inventory import portable
from zerofit.errors import CheckpointError


@dataclass
class Model:
    entries: dict[str, ModelEntry] = field(default_factory=dict)
    tensors: dict[str, Joined] = field(default_factory=dict)
    """By the key that the entries give."""
    unsaved: list[str] = field(default_factory=list)
    """Names whose values DeepSpeed did not save: at stage 3, those that are neither frozen nor in the optimizer."""
    lacks_frozen: bool = False
    """Whether it is known to have been saved with `exclude_frozen_parameters`."""

    def names_of(self, kind: Kind) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.kind == kind]


def module_of(saved: dict[str, Any]) -> dict[str, Any]:
    """The state_dict in a model file. At stage 3 its parameters are empty."""
    return {portable(name): value for name, value in saved["module"].items()}


def _sharded_frozen_weights(source: Source) -> dict[str, Joined]:
    weights = {}
    for name, shape in (source.model.get("frozen_param_shapes") or {}).items():
        shares = [model["frozen_param_fragments"][name] for model in source.models]
        if any(share.size != share_of(shape, len(shares)) for share in shares):
            raise CheckpointError(
                f"{source.folder} has only a part of the frozen weight {name}, as when it was swapped to NVMe. Under "
                "DeepSpeed, save again with exclude_frozen_parameters=True."
            )
        weights[portable(name)] = Joined.from_each(shares, 0, tuple(shape))
    return weights


def _ties(source: Source, module: dict[str, Any], weights: set[str]) -> dict[str, str]:
    """For each further name of a tensor, the name under which its values are saved."""
    by_memory = defaultdict(list)
    for name, value in module.items():
        if isinstance(value, SavedTensor):
            by_memory[value].append(name)
    ties: dict[str, str] = {}
    # DeepSpeed's own list lacks buffers and modules that are used twice, and stage 0 has none.
    for names in by_memory.values():
        saved_as = [name for name in names if name in weights] or names[:1]
        if len(saved_as) == 1:
            ties |= {name: saved_as[0] for name in names if name != saved_as[0]}
    for name, first in (source.model.get("shared_params") or {}).items():
        value = module.get(portable(name))
        # Below stage 3 that list goes by address, which all tensors with no elements have in common.
        if isinstance(value, SavedTensor) and (source.shards_weights or value.size):
            ties[portable(name)] = portable(first)
    return {name: first for name, first in ties.items() if name not in weights}


def read_model(source: Source, flats: list[Flat]) -> Model:
    module, buffers = module_of(source.model), set(map(portable, source.model["buffer_names"]))
    masters = {name: weight for flat in flats for name, weight in flat.cut(flat.masters).items()}
    frozen = _sharded_frozen_weights(source) if source.shards_weights else {}
    ties = _ties(source, module, {*masters, *frozen})
    # From stage 2 on, the frozen parameters are listed unless they are left out.
    model = Model(lacks_frozen=source.shards_gradients and source.model.get("frozen_param_shapes", {}) is None)

    for name in dict.fromkeys([*module, *masters]):
        first = ties.get(name, name)
        value, kind, tensor = module.get(first), None, None
        if first in masters:
            kind, tensor = "trainable", masters[first]
        elif first in frozen:
            kind, tensor = "frozen", frozen[first]
        elif first not in module:  # only a frozen weight's first name is left out
            model.lacks_frozen = True
        elif not isinstance(value, SavedTensor) or name.endswith("_extra_state"):
            model.entries[name] = ModelEntry(kind="extra")
        elif first in buffers:
            kind, tensor = "buffer", Joined.whole(value)
        elif source.shards_weights and not value.size:
            model.unsaved.append(name)
        else:  # stage 0 does not say which weights train
            kind, tensor = "frozen" if flats else "trainable", Joined.whole(value)
        if kind and tensor:
            model.entries[name] = ModelEntry(kind=kind, tensor=f"model/{first}")
            model.tensors[f"model/{first}"] = tensor
    return model
