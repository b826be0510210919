"""Pairs a model's tensors with a checkpoint's, and names whatever does not pair."""

import logging
from dataclasses import dataclass, field

from zerofit.checkpoint.format.manifest import Manifest
from zerofit.checkpoint.state.inventory import Inventory, Item, portable
from zerofit.errors import CheckpointError, some_of

ALL_FROZEN = "*"
"""An entry of this name stands for the frozen weights that DeepSpeed left out, with neither names nor checksums."""

_log = logging.getLogger("zerofit")


@dataclass
class Match:
    stored: dict[Item, str] = field(default_factory=dict)
    left_out: dict[Item, str] = field(default_factory=dict)
    """Each with its key in the checkpoint."""
    in_extra_state: list[Item] = field(default_factory=list)
    """The scales of bitsandbytes' weights, where the checkpoint was saved before those were sharded."""


def match(inventory: Inventory, manifest: Manifest, *, strict: bool, quiet: bool) -> Match:
    found, mine, saved = Match(), inventory.entries(), manifest.model
    misshapen, untied = [], []
    missing = [name for name in map(portable, inventory.extra) if name not in saved or saved[name].kind != "extra"]
    for item in inventory.items.values():
        if item.kind == "frozen" and ALL_FROZEN in saved and saved.keys().isdisjoint(item.names):
            continue
        if item.is_packed and item.names[0] in saved and saved[item.names[0]].kind == "extra":
            found.in_extra_state.append(item)
            continue
        keys = list(dict.fromkeys(key for name in item.names if name in saved and (key := saved[name].tensor)))
        missing += [name for name in item.names if name not in saved or not saved[name].tensor]
        if not keys:
            continue
        shape = (manifest.tensors.get(keys[0]) or manifest.left_out[keys[0]]).shape
        if shape != item.spec.shape:
            misshapen.append(f"{item.names[0]} ({tuple(shape)} there, {tuple(item.spec.shape)} here)")
        if len(keys) > 1:
            untied.append(" and ".join(item.names))
        (found.stored if keys[0] in manifest.tensors else found.left_out)[item] = keys[0]
    # Scales are of no use without their codes, and quantising anew may give them other last bits.
    idle = {item for codes, *scales in inventory.packed_items() if codes in found.left_out for item in scales}
    found.left_out = {item: key for item, key in found.left_out.items() if item not in idle}
    found.in_extra_state = [item for item in found.in_extra_state if item not in idle]
    problems = {
        "Missing from the checkpoint": missing,
        "Extra in the checkpoint": [name for name in saved if name not in mine and name != ALL_FROZEN],
        "Misshapen": misshapen,
        "Tied here, but not there": untied,
    }
    listed = "".join(f"\n  {title}: {some_of(names, 20)}" for title, names in problems.items() if names)
    if listed and (strict or misshapen):
        way_out = "" if misshapen else ", or pass load_module_strict=False and load_module_only=True"
        raise CheckpointError(f"It is another model's.{listed}\nBuild the model that was saved{way_out}.")
    if listed and not quiet:
        _log.warning("zerofit: the checkpoint fits the model only in part.%s", listed)
    return found
