"""Small helpers that scripts and Hugging Face import from DeepSpeed."""

import functools
import logging
import operator
import random
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
import torch.utils.checkpoint

from zerofit.compat.accelerator import get_accelerator
from zerofit.compat.parameters import all_experts
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.errors import size_text
from zerofit.parallel.expert.stand_ins import stack_behind

# Not below "zerofit": Trainer sets this one's level, which must not hide the engine's warnings.
logger = logging.getLogger("DeepSpeed")
logger.addHandler(logging.StreamHandler())
logger.propagate = False
_offloads: weakref.WeakSet[InputOffload] = weakref.WeakSet()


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
    """Copies that are no views of a flat buffer. Tied tensors stay tied.

    Accelerate calls it on every rank, so here the experts of an expert-parallel group can be joined.
    """
    clones: dict[Any, torch.Tensor] = {}

    def clone(value: Any) -> Any:
        if (stack := stack_behind(value)) is not None:
            return all_experts(stack, device)
        if isinstance(value, torch.Tensor):
            key = value.device, value.data_ptr(), value.shape, value.stride(), value.dtype
            if key not in clones:
                clones[key] = value.detach().to(device, copy=True)
            return clones[key]
        if isinstance(value, Mapping):
            return {name: clone(inner) for name, inner in value.items()}
        return type(value)(map(clone, value)) if type(value) in (list, tuple) else value

    return clone(item)


def set_random_seed(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def empty_cache() -> None:
    get_accelerator().empty_cache()
    get_accelerator().reset_peak_memory_stats()


def clip_grad_norm_(parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
    return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)


def recursive_getattr(model: Any, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


@contextmanager
def OnDevice(dtype: torch.dtype, device: Any = "meta", enabled: bool = True) -> Iterator[None]:
    """Tensors that are made inside have this device, and floating-point ones this type."""
    with ExitStack() as exits:
        if enabled:
            exits.enter_context(torch.device(device))
            exits.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        yield


def offload_with(offload: InputOffload | None) -> None:
    """For `checkpoint`, which is not told of an engine."""
    _offloads.update([offload] if offload else [])


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    bound = functools.partial(function, **kwargs)
    call = functools.partial(torch.utils.checkpoint.checkpoint, bound, *args, use_reentrant=False)
    offload = next((each for each in _offloads if each.pages.is_open), None)
    return offload.around(args[0], call) if offload and args else call()


def configure(mpu_: Any = None, deepspeed_config: Any = None, *_hints: Any, **_named_hints: Any) -> None:
    """The options are those of the config's `activation_checkpointing`, none of which changes a result."""


def is_configured() -> bool:
    return True


def reset() -> None:
    """There are no buffers to reset."""
