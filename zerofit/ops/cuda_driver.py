"""Loads compiled kernels into the CUDA context that torch uses, and launches them on torch's current stream."""

import ctypes
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise RuntimeError(f"{function.__name__} failed with {status.name}.")
    return results[0] if results else None


class CudaModule:
    def __init__(self, cubin: Path, device: torch.device) -> None:
        from cuda.bindings import driver

        self._driver, self._device = driver, device
        self._context = _call(driver.cuDevicePrimaryCtxRetain, _call(driver.cuDeviceGet, device.index))
        self._module = self._call_in_context(driver.cuModuleLoad, bytes(cubin))
        self._functions: dict[str, Any] = {}

    def _call_in_context(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # A thread may have another device's context, or none yet, as autograd's threads do.
        _call(self._driver.cuCtxPushCurrent, self._context)
        try:
            return _call(function, *arguments)
        finally:
            self._driver.cuCtxPopCurrent()

    def launch(self, name: str, blocks: int, threads: int, argument: bytes) -> None:
        """The driver copies the kernel's one argument before this returns."""
        driver = self._driver
        if name not in self._functions:
            self._functions[name] = self._call_in_context(driver.cuModuleGetFunction, self._module, name.encode())
        pointers, stream = (ctypes.c_char_p * 1)(argument), torch.cuda.current_stream(self._device).cuda_stream
        shape = blocks, 1, 1, threads, 1, 1
        self._call_in_context(
            driver.cuLaunchKernel, self._functions[name], *shape, 0, stream, ctypes.addressof(pointers), 0
        )
