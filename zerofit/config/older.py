"""DeepSpeed's older spellings, rewritten as sections, so that all that reads or edits a config finds one form."""

from collections.abc import Mapping
from typing import Any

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


def modernised(data: Mapping[str, Any]) -> dict[str, Any]:
    """A faulty value stays as it is, for validation to name."""
    data = _undotted(data)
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
