"""Small helpers that scripts and Hugging Face import from DeepSpeed."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import psutil
import torch
import torch.distributed as dist
import torch.utils.checkpoint

from zerofit.compat.accelerator import get_accelerator
from zerofit.errors import size_text

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"

# Not below "zerofit": Trainer sets this one's level, which must not hide the engine's warnings.
logger = logging.getLogger("DeepSpeed")
logger.addHandler(logging.StreamHandler())
logger.propagate = False


def _rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def log_dist(message: str, ranks: Collection[int] | None = None, level: int = logging.INFO) -> None:
    if not dist.is_initialized() or {-1, _rank()} & set(ranks or ()):
        logger.log(level, "[Rank %d] %s", _rank(), message)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and not _rank():
        device = get_accelerator()
        sizes = map(size_text, (device.memory_allocated(), device.max_memory_allocated(), psutil.virtual_memory().used))
        print("{}: {} on the device, at most {}; the host uses {}".format(message, *sizes))


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    """Copies that are no views of a flat buffer. Tied tensors stay tied."""
    clones: dict[Any, torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            key = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
            if key not in clones:
                clones[key] = value.detach().to(device, copy=True)
            return clones[key]
        if isinstance(value, Mapping):
            return {name: clone(inner) for name, inner in value.items()}
        return type(value)(map(clone, value)) if type(value) in (list, tuple) else value

    return clone(item)


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def configure(mpu_: Any = None, deepspeed_config: Any = None, *_hints: Any, **_named_hints: Any) -> None:
    """The options are those of the config's `activation_checkpointing`, none of which changes a result."""


def is_configured() -> bool:
    return True


def reset() -> None:
    """There are no buffers to reset."""
