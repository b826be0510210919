"""The low-bit optimizers of bitsandbytes and torchao. They keep a scale for each block of a tensor's state, and small
tensors' state in full precision, so each tensor has an owner. They are known by their classes' names and modules."""

import copy
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zerofit.instances import is_instance

_TORCHAO_BITS = {"Adam8bit": 8, "AdamW8bit": 8, "AdamFp8": 8, "AdamWFp8": 8, "Adam4bit": 4, "AdamW4bit": 4}
_SMALLEST_OF_TORCHAO = 4096
_BLOCK_OF_BITSANDBYTES = 256


def is_of_bitsandbytes(optimizer: Optimizer) -> bool:
    """Exact classes only: a subclass may have changed the update."""
    is_its_own = type(optimizer).__module__.startswith("bitsandbytes.optim.")
    return is_its_own and is_instance(optimizer, "bitsandbytes.optim.optimizer", "Optimizer8bit")


def is_of_torchao(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__ == "torchao.optim.adam" and type(optimizer).__name__ in _TORCHAO_BITS


def is_blockwise(optimizer: Optimizer) -> bool:
    return is_of_bitsandbytes(optimizer) or is_of_torchao(optimizer)


def state_bytes(optimizer: Any) -> dict[Tensor, float]:
    """For each parameter, the bytes for each of its weights."""
    overrides = _overrides_of(optimizer) if is_of_bitsandbytes(optimizer) else {}
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {each: _bytes_per_weight(optimizer, each.numel(), overrides.get(id(each), {})) for each in parameters}


def _bytes_per_weight(optimizer: Any, size: int, override: dict[str, Any]) -> float:
    if is_of_torchao(optimizer):
        states = 2 + bool(optimizer.param_groups[0]["amsgrad"])
        is_narrow = size >= _SMALLEST_OF_TORCHAO and not size % optimizer.block_size
        return states * (_TORCHAO_BITS[type(optimizer).__name__] / 8 + 4 / optimizer.block_size if is_narrow else 4)
    has_two = is_instance(optimizer, "bitsandbytes.optim.optimizer", "Optimizer2State")
    states = 1 + has_two + (optimizer.optimizer_name == "ademamix")
    options = vars(optimizer.args) | override
    is_narrow = options["optim_bits"] == 8 and size >= options["min_8bit_size"]
    return states * (1 + 4 / _BLOCK_OF_BITSANDBYTES if is_narrow else 4)


def _overrides_of(optimizer: Any) -> dict[int, dict[str, Any]]:
    """By a parameter's id. Trainer keeps embeddings in 32 bits this way."""
    manager = optimizer.mng
    return manager.pid2config | {
        id(getattr(each, name)): own for each, name, own in manager.module_weight_config_triple
    }


class Adoption:
    """Until `close`, one of bitsandbytes' can be stepped on some of its parameters, and loads as torch's do."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer, self._manager = optimizer, optimizer.mng
        optimizer.check_overrides()
        optimizer.initialized = True  # else its first step would move the state to where the model's weights lie
        # It finds an override by the parameter's place in the groups, and a step shows it only some of them.
        self._overrides = {
            parameter: self._manager.index2config.get((at, index), {})
            for at, group in enumerate(optimizer.param_groups)
            for index, parameter in enumerate(group["params"])
        }
        optimizer.mng = copy.copy(self._manager)
        optimizer.mng.index2config = {}
        vars(optimizer).update(get_config=self._config, load_state_dict=self._load)

    def _config(self, at: int, index: int, group: dict[str, Any]) -> Any:
        usual = type(self._optimizer).get_config(self._optimizer, at, index, group)
        return usual | self._overrides.get(group["params"][index], {})

    def _load(self, saved: dict[str, Any], move_to_device: bool = True) -> None:
        """Its own runs no hooks, and would give every rank all of the state."""
        inner = getattr(self._optimizer, "_FSDP_WRAPPED_QUANT_STATE_KEY", None)
        state = {
            number: {key: value for key, value in entry.items() if key != inner} | entry.get(inner, {})
            for number, entry in saved["state"].items()
        }
        Optimizer.load_state_dict(self._optimizer, saved | {"state": state})

    def close(self) -> None:
        self._optimizer.mng = self._manager
        for name in ("get_config", "load_state_dict"):
            vars(self._optimizer).pop(name, None)
