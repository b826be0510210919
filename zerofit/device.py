"""The device layer: long-lived memory, pinned memory, and copies between host and device on side streams.

A buffer has one owner. It passes to a copy when that starts, and back when the copy's `wait` returns.
"""

import contextlib
import ctypes
import functools
import mmap
import weakref
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

Tier = Literal["device", "host", "disk"]
T = TypeVar("T")

CPU = torch.device("cpu")
_LARGE_BYTES = 1 << 20


def _mapped(size: int, dtype: torch.dtype, *, forks: bool = True) -> tuple[Tensor, object]:
    """Page-aligned host memory, in huge pages where the kernel has them, and an object that dies with it."""
    memory = mmap.mmap(-1, size * dtype.itemsize, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):
        if not forks:  # a data loader's workers would each get a full copy of pinned pages
            memory.madvise(mmap.MADV_DONTFORK)
        memory.madvise(mmap.MADV_HUGEPAGE)
    owner = np.frombuffer(memory, dtype=np.uint8)
    return torch.frombuffer(owner, dtype=dtype), owner


def allocate(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised, for state that lives as long as the engine. On the CPU a large buffer gets its own mapping:
    in malloc's heap it would lie between activations, whose holes could then be neither joined nor given back."""
    if device.type != "cpu" or size * dtype.itemsize < _LARGE_BYTES:
        return torch.empty(size, dtype=dtype, device=device)
    return _mapped(size, dtype)[0]


def dense(tensor: Tensor) -> Tensor:
    """The values in row-major order, in memory that can be read as bytes. It copies only if it must.

    `contiguous()` is not enough: it leaves a conjugate pending, and the stride of a single value as it is."""
    values = tensor.resolve_conj().resolve_neg().contiguous()
    return values.as_strided(values.shape, (1,) * values.dim()) if values.numel() == 1 else values


def write_back(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor what was written to `dense(tensor)`. It takes over a copy, as an expanded one cannot be written."""
    if values.data_ptr() != tensor.data_ptr() and not torch.equal(values, tensor):
        tensor.data = values


def release_free_heap() -> None:
    """glibc keeps the freed memory that lies below anything still in use."""
    with contextlib.suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def _call_inside(context: Callable[[], contextlib.AbstractContextManager[None]], call: Callable[[], object]) -> None:
    with context():
        call()


class Transfer:
    """A copy that may still be running."""

    def __init__(self, finish: Callable[[], object] | None = None) -> None:
        self._finish = finish

    @staticmethod
    def of_all(transfers: "list[Transfer]") -> "Transfer":
        def finish() -> None:
            for transfer in transfers:
                transfer.wait()

        return Transfer(finish)

    @property
    def is_over(self) -> bool:
        return self._finish is None

    def wait(self) -> None:
        finish, self._finish = self._finish, None
        if finish:
            finish()

    def wait_inside(self, context: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        if finish := self._finish:
            self._finish = functools.partial(_call_inside, context, finish)

    def then(self, start: Callable[[], T]) -> T:
        """Start a collective that reads what is being copied."""
        self.wait()
        return start()


class Device:
    """For a rank that computes on the CPU, where the host is the device and there is nothing to copy."""

    has_host_tier = False

    def __init__(self, compute: torch.device) -> None:
        self.compute = compute

    def allocate_host(self, size: int, dtype: torch.dtype, *, pinned: bool) -> Tensor:
        return _mapped(size, dtype)[0]

    def is_host(self, tensor: Tensor) -> bool:
        return tensor.device.type == "cpu"

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        target.copy_(source)
        return Transfer()

    def from_now(self) -> contextlib.AbstractContextManager[object]:
        """For another thread. Its copies inside wait for what this thread has given the device so far, and no more."""
        return contextlib.nullcontext()

    def free_bytes(self) -> int | None:
        """None where the device's memory is the host's."""
        return None


class _StreamTransfer(Transfer):
    def __init__(self, stream: torch.cuda.Stream, tensors: tuple[Tensor, Tensor]) -> None:
        done = stream.record_event()
        # The host waits, since it may touch the host buffer next. Until then the allocator must not reuse either.
        super().__init__(lambda: (done.synchronize(), tensors))
        self._stream = stream

    def then(self, start: Callable[[], T]) -> T:
        with torch.cuda.stream(self._stream):  # NCCL begins after what the current stream has queued
            return start()


class CudaDevice(Device):
    has_host_tier = True

    def __init__(self, compute: torch.device) -> None:
        super().__init__(compute)
        self._to_device, self._to_host = torch.cuda.Stream(compute), torch.cuda.Stream(compute)
        self._waiting = torch.cuda.Stream(compute)

    def allocate_host(self, size: int, dtype: torch.dtype, *, pinned: bool) -> Tensor:
        tensor, owner = _mapped(size, dtype, forks=not pinned)
        if pinned:  # by hand, because torch's pinned allocator rounds sizes up to a power of two
            tensor.zero_()  # all threads take the page faults, where the driver would take them on one
            runtime = torch.cuda.cudart()
            torch.cuda.check_error(int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)))
            weakref.finalize(owner, runtime.cudaHostUnregister, tensor.data_ptr()).atexit = False
        return tensor

    def copy(self, target: Tensor, source: Tensor) -> Transfer:
        if self.is_host(target) == self.is_host(source):
            return super().copy(target, source)
        stream = self._to_host if self.is_host(target) else self._to_device
        stream.wait_stream(torch.cuda.current_stream(self.compute))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
        return _StreamTransfer(stream, (target, source))

    def from_now(self) -> contextlib.AbstractContextManager[object]:
        return self._after(torch.cuda.current_stream(self.compute).record_event())

    @contextlib.contextmanager
    def _after(self, event: torch.cuda.Event) -> Iterator[None]:
        self._waiting.wait_event(event)
        with torch.cuda.device(self.compute), torch.cuda.stream(self._waiting):
            yield

    def free_bytes(self) -> int:
        cached = torch.cuda.memory_reserved(self.compute) - torch.cuda.memory_allocated(self.compute)
        return torch.cuda.mem_get_info(self.compute)[0] + cached


def open_device(compute: torch.device) -> Device:
    return CudaDevice(compute) if compute.type == "cuda" else Device(compute)
