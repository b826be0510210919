"""Which keys of a file make which tensors of a transformers model, by transformers' own conversion mapping."""

import copy
import importlib.util
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Conversion:
    """Makes one or more of the model's tensors from one or more keys. Without a converter it only renames."""

    name: str
    """Of the first tensor that it makes."""
    keys: dict[str, str | None] = field(default_factory=dict)
    """Each with the converter's pattern that it matched."""
    converter: Any = None
    model: Any = None

    def apply(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """By name. On meta tensors, this shows what it makes and costs nothing."""
        if self.converter is None:
            return {self.name: stored[next(iter(self.keys))]}
        converter = copy.deepcopy(self.converter)  # it collects what it is given
        for key, pattern in self.keys.items():
            converter.add_tensor(self.name, key, pattern, stored[key])
        made = converter.convert(self.name, model=self.model, config=self.model.config)
        if isinstance(made, tuple):  # early releases of transformers 5 give the errors too
            made = made[0]
        return {name: values[0] if isinstance(values, list) else values for name, values in made.items()}

    def narrowed(self, count: int, span: range) -> "Conversion | None":
        """For some of `count` experts, where each has keys of its own. None if they do not."""
        by_pattern = defaultdict(list)
        for key, pattern in self.keys.items():
            by_pattern[pattern].append(key)
        if any(len(keys) != count for keys in by_pattern.values()):
            return None
        kept = {keys[expert] for keys in by_pattern.values() for expert in span}
        return replace(self, keys={key: pattern for key, pattern in self.keys.items() if key in kept})


@dataclass
class Mapped:
    conversions: list[Conversion]
    used: list[Any]
    """The entries of the mapping that matched. `save_pretrained` undoes just these."""


def has_conversions() -> bool:
    """Before version 5, transformers saved a model under its own names."""
    return importlib.util.find_spec("transformers.core_model_loading") is not None


def map_keys(skeleton: Any, keys: list[str]) -> Mapped:
    """Keys for which the model has no use are left out."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    mapping, state, prefix = get_model_conversion_mapping(skeleton), skeleton.state_dict(), skeleton.base_model_prefix
    renamings = [entry for entry in mapping if isinstance(entry, loading.WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, loading.WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    conversions: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):  # so that expert 10 comes after expert 9
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        if name not in state:
            continue
        if name not in conversions:
            conversions[name] = Conversion(name, converter=by_pattern.get(pattern), model=skeleton)
        conversion = conversions[name]
        if not conversion.keys or (conversion.converter and pattern):
            conversion.keys[key] = pattern
    used = [entry for entry in mapping if not hasattr(entry, "was_used") or entry.was_used()]
    return Mapped(list(conversions.values()), used)
