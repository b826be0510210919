"""`deepspeed.get_accelerator()`: torch.cuda under DeepSpeed's names, or the CPU."""

import functools
from typing import Any

import psutil
import torch

from zerofit.compat.comm import get_local_rank
from zerofit.launcher.memory import free_host_bytes, total_host_bytes

_MEMORY = "memory_allocated max_memory_allocated memory_reserved max_memory_reserved".split()
_OLDER_NAMES = {"memory_cached": "memory_reserved", "max_memory_cached": "max_memory_reserved"}
_IDLE_ON_A_CPU = "empty_cache reset_peak_memory_stats reset_max_memory_allocated synchronize set_device".split()


class Accelerator:
    def __init__(self) -> None:
        self._name = "cuda" if torch.cuda.is_available() else "cpu"
        self._on_gpu = self._name == "cuda"

    def device_name(self, device_index: int | str | None = None) -> str:
        return f"cuda:{device_index}" if self._on_gpu and device_index is not None else self._name

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def current_device(self) -> int:
        return torch.cuda.current_device() if self._on_gpu else get_local_rank()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "nccl" if self._on_gpu else "gloo"

    def is_bf16_supported(self) -> bool:
        return not self._on_gpu or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16, *[torch.bfloat16] * self.is_bf16_supported()]

    def is_synchronized_device(self) -> bool:
        return not self._on_gpu

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._name

    def get_rng_state(self, device_index: int | None = None) -> torch.Tensor:
        return torch.cuda.get_rng_state(self.device(device_index)) if self._on_gpu else torch.get_rng_state()

    def set_rng_state(self, new_state: torch.Tensor, device_index: int | None = None) -> None:
        if self._on_gpu:
            torch.cuda.set_rng_state(new_state, self.device(device_index))
        else:
            torch.set_rng_state(new_state)

    def initial_seed(self) -> int:
        return torch.cuda.initial_seed() if self._on_gpu else torch.initial_seed()

    def range_push(self, msg: str) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        if self._on_gpu:
            torch.cuda.nvtx.range_pop()

    def is_pinned(self, tensor: torch.Tensor) -> bool:
        return tensor.is_pinned()

    def pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory() if self._on_gpu else tensor

    def total_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[1] if self._on_gpu else total_host_bytes()

    def available_memory(self, device_index: int | None = None) -> int:
        return torch.cuda.mem_get_info(device_index)[0] if self._on_gpu else free_host_bytes()

    def __getattr__(self, name: str) -> Any:
        name = _OLDER_NAMES.get(name, name)
        if not self._on_gpu and name in _MEMORY:
            return lambda *_: psutil.Process().memory_info().rss
        if not self._on_gpu and name in _IDLE_ON_A_CPU:
            return lambda *_: None
        if not self._on_gpu and name in ("manual_seed", "manual_seed_all"):
            return torch.manual_seed
        if name.startswith("_") or not hasattr(home := getattr(torch, self._name), name):
            raise AttributeError(f"zerofit does not offer get_accelerator().{name}. Use torch.accelerator.")
        return getattr(home, name)


@functools.cache
def get_accelerator() -> Accelerator:
    return Accelerator()
