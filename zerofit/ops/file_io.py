"""Asynchronous reads and writes of host tensors: the compiled op, and the same on Python's threads."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int32, c_int64, c_void_p
from typing import Protocol

import torch
from torch import Tensor

from zerofit.ops.builder import find_or_build
from zerofit.ops.kernels import open_library, ops_are_off
from zerofit.ops.toolchain import OpUnavailable, find_cxx, io_recipe

END_OF_FILE = -1


class FileQueue(Protocol):
    def submit(self, descriptor: int, offset: int, memory: Tensor, *, writes: bool) -> Callable[[], int]:
        """Call the result once. It waits, and gives 0, an errno or END_OF_FILE. Keep `memory` alive until then."""

    def close(self) -> None:
        """Finishes what is queued."""


class CompiledQueue:
    def __init__(self, threads: int, block_bytes: int) -> None:
        if ops_are_off():
            raise OpUnavailable("ZEROFIT_OPS is 0.")
        self._library = library = open_library(find_or_build(io_recipe(), find_cxx))
        library.zf_io_open.restype = library.zf_io_submit.restype = c_void_p
        library.zf_io_submit.argtypes = [c_void_p, c_int32, c_int32, c_void_p, c_int64, c_int64, c_int64]
        library.zf_io_wait.argtypes, library.zf_io_close.argtypes = [c_void_p, c_void_p], [c_void_p]
        self._queue, self._block_bytes = library.zf_io_open(threads), block_bytes
        if not self._queue:
            raise OpUnavailable(f"{threads} threads for I/O cannot be started. Lower aio.queue_depth.")

    def submit(self, descriptor: int, offset: int, memory: Tensor, *, writes: bool) -> Callable[[], int]:
        span = memory.data_ptr(), memory.nbytes, offset, self._block_bytes
        request = self._library.zf_io_submit(self._queue, descriptor, writes, *span)
        return functools.partial(self._library.zf_io_wait, self._queue, request)

    def close(self) -> None:
        self._library.zf_io_close(self._queue)


def _transfer(descriptor: int, offset: int, memory: memoryview, writes: bool) -> int:
    try:
        while memory:
            done = (os.pwritev if writes else os.preadv)(descriptor, [memory], offset)
            if not done:
                return END_OF_FILE
            memory, offset = memory[done:], offset + done
    except OSError as error:
        return error.errno or END_OF_FILE
    return 0


class PythonQueue:
    def __init__(self, threads: int, block_bytes: int) -> None:
        self._threads, self._block_bytes = ThreadPoolExecutor(threads), block_bytes

    def submit(self, descriptor: int, offset: int, memory: Tensor, *, writes: bool) -> Callable[[], int]:
        raw, size = memory.view(torch.uint8).numpy().data, self._block_bytes
        blocks = [
            self._threads.submit(_transfer, descriptor, offset + at, raw[at : at + size], writes)
            for at in range(0, len(raw), size)
        ]
        return lambda: max((block.result() for block in blocks), key=abs, default=0)

    def close(self) -> None:
        self._threads.shutdown()
