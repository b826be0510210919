"""DeepSpeed's older spellings, rewritten as sections, so that all that reads or edits a config finds one form."""

from collections.abc import Mapping
from typing import Any

from zerofit.config.zero import ZeroConfig

_OFFLOADS_WEIGHTS = ("cpu_offload_param", "cpu_offload_params")


def modernised(data: Mapping[str, Any]) -> dict[str, Any]:
    """A faulty value stays as it is, for validation to name."""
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
