"""Shorthands and DeepSpeed's older spellings, written out, so that all that reads or edits a config finds one form."""

from collections.abc import Mapping
from typing import Any

from zerofit.config.section import is_off
from zerofit.config.zero import ZeroConfig

_OFFLOADS_WEIGHTS = ("cpu_offload_param", "cpu_offload_params")


def dotted_key(key: Any) -> str | None:
    """TRL writes sizes such as "zero_optimization.reduce_bucket_size" at the top level. Gives the inner key.

    Any other key of that form is an error, since DeepSpeed would not have read what the user meant to set.
    """
    section, _, inner = str(key).partition(".")
    is_size = inner.endswith(("_bucket_size", "_persistence_threshold"))
    return inner if section == "zero_optimization" and is_size and inner in ZeroConfig.spellings() else None


def _undotted(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """A dotted key counts unless the section has the same one, which is all that DeepSpeed reads."""
    zero, names = data.get("zero_optimization", {}), ZeroConfig.spellings()
    if not isinstance(zero, Mapping):
        return data
    taken = {names.get(key) for key in zero}
    moved = {key: inner for key in data if (inner := dotted_key(key)) and names[inner] not in taken}
    if not moved:
        return data
    section = {**zero, **{inner: data[key] for key, inner in moved.items()}}
    return {key: value for key, value in data.items() if key not in moved} | {"zero_optimization": section}


def _with_activations_written_out(data: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(switch := data.get("tiling"), bool):
        data = {**data, "tiling": {"loss": switch, "mlp": switch}}
    section = data.get("activation_checkpointing")
    if not isinstance(section, Mapping):
        return data
    section, offload = dict(section), section.get("offload") or {}
    if section.get("enabled") is None and not (is_off(offload) and is_off(section.get("keep"))):
        section["enabled"] = True
    if str(section.get("cpu_checkpointing")).lower() in ("true", "1") and isinstance(offload, Mapping):
        section["enabled"] = section.get("enabled") or False
        section["offload"] = {**offload, "device": "cpu"} if is_off(offload.get("device")) else offload
    return {**data, "activation_checkpointing": section}


def modernised(data: Mapping[str, Any]) -> dict[str, Any]:
    """A faulty value stays as it is, for validation to name."""
    data = _with_activations_written_out(_undotted(data))
    zero = data.get("zero_optimization")
    if isinstance(zero, bool):
        return {**data, "zero_optimization": {"stage": int(zero)}}
    older = ZeroConfig.peek(zero, *_OFFLOADS_WEIGHTS)
    if not (isinstance(zero, Mapping) and older and older.cpu_offload_param):
        return dict(data)
    section = zero.get("offload_param") or {}
    if isinstance(section, Mapping) and str(section.get("device")).lower() == "none":
        section = {**section, "device": "cpu"}
    newer = {key: value for key, value in zero.items() if key not in _OFFLOADS_WEIGHTS}
    return {**data, "zero_optimization": newer | {"offload_param": section}}
