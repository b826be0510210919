"""The names that go with `engine.offload_states()`."""

from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch

from zerofit.device import CPU


class OffloadDeviceEnum(str, Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


_KINDS = {
    OffloadStateTypeEnum.optim_states: "optimizer",
    OffloadStateTypeEnum.hp_params: "master",
    OffloadStateTypeEnum.lp_params: "weights",
    OffloadStateTypeEnum.lp_grads: "gradients",
    OffloadStateTypeEnum.contiguous_grad_buffer: "gradients",
}


def kinds_of(states: Iterable[Any] | None) -> list[str]:
    return [_KINDS[OffloadStateTypeEnum(state)] for state in (_KINDS if states is None else states)]


def get_state_devices(model: Any, state: OffloadStateTypeEnum) -> set[torch.device]:
    """`model` is an engine. In fp32 the weights are their own master."""
    rows = [row for row in model.memory_report().rows if row.measured and row.tier != "disk"]
    (kind,) = kinds_of([state])
    if kind == "master" and all(row.kind != kind for row in rows):
        kind = "weights"
    return {model.device if row.tier == "device" else CPU for row in rows if row.kind == kind}
