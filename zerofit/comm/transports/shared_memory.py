"""Memory that all ranks map, for CPU ranks on one Linux host.

It comes from memfd_create: a container's /dev/shm is tiny, and a killed job must leave nothing behind.
"""

import contextlib
import mmap
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from zerofit.comm.world import START_UP, World

PAGE = mmap.PAGESIZE
# Bits of a /proc/self/pagemap entry.
_PRESENT_OR_SWAPPED, _OF_A_FILE = np.uint64(3 << 62), np.uint64(1 << 61)


def whole_pages(size: int) -> int:
    return -(-size // PAGE) * PAGE


class Mapping:
    """One file, mapped twice. Writes to the *shared* mapping reach every rank. The *private* one shows the same
    memory until this rank writes a page of it, which then becomes its own copy."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._shared = mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED)
        self._private = mmap.mmap(descriptor, size, flags=mmap.MAP_PRIVATE)
        self._private_start = self.private(0, 1, torch.uint8).data_ptr()

    def shared(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._shared, dtype=dtype, count=count, offset=offset)

    def private(self, offset: int, count: int, dtype: torch.dtype) -> Tensor:
        return torch.frombuffer(self._private, dtype=dtype, count=count, offset=offset)

    def was_written(self, private: Tensor) -> bool:
        """The kernel knows which pages it had to copy, so this does not read the tensor."""
        with Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
            raw = os.pread(pagemap.fileno(), whole_pages(private.nbytes) // PAGE * 8, private.data_ptr() // PAGE * 8)
        entries = np.frombuffer(raw, dtype=np.uint64)
        return bool((((entries & _PRESENT_OR_SWAPPED) != 0) & ((entries & _OF_A_FILE) == 0)).any())

    def discard_writes(self, private: Tensor) -> None:
        self._private.madvise(mmap.MADV_DONTNEED, private.data_ptr() - self._private_start, private.nbytes)


@contextlib.contextmanager
def _new_file(size: int) -> Iterator[int]:
    descriptor = os.memfd_create("zerofit")
    try:
        os.ftruncate(descriptor, size)
        yield descriptor
    finally:
        os.close(descriptor)


def _kernel_behaves() -> bool:
    """Sandboxes such as gVisor differ from Linux in what a Mapping relies on."""
    with _new_file(PAGE) as descriptor:
        mapping = Mapping(descriptor, PAGE)
    shared, private = mapping.shared(0, 1, torch.uint8), mapping.private(0, 1, torch.uint8)
    starts_empty = private.item() == 0
    shared.fill_(1)
    sees_shared_writes = private.item() == 1 and not mapping.was_written(private)
    private.fill_(2)
    keeps_own_writes = mapping.was_written(private) and shared.item() == 1
    mapping.discard_writes(private)
    return starts_empty and sees_shared_writes and keeps_own_writes and private.item() == 1


def _host_identity() -> list[object] | None:
    """Containers on one machine can have one host name, so this goes by the kernel and its namespaces."""
    try:
        namespaces = [Path(f"/proc/self/ns/{kind}").stat().st_ino for kind in ("pid", "net")]
        return [Path("/proc/sys/kernel/random/boot_id").read_text(), *namespaces] if _kernel_behaves() else None
    except (OSError, AttributeError):
        return None


def map_together(world: World, size: int) -> Mapping | None:
    """Call it on every rank. All get the same new memory, or all get None."""
    identity = _host_identity()
    if len(world.control.all_gather(START_UP, identity)) > 1 or identity is None:
        return None
    size, mapping = max(size, PAGE), None
    with contextlib.ExitStack() as exits:
        path = None
        if world.rank == 0:
            with contextlib.suppress(OSError):
                path = f"/proc/{os.getpid()}/fd/{exits.enter_context(_new_file(size))}"
        if path := world.control.all_gather(START_UP, path)[0]:
            with contextlib.suppress(OSError), Path(path).open("r+b") as file:
                mapping = Mapping(file.fileno(), size)
        # Rank 0 keeps the file open until all have answered.
        all_mapped = world.control.all_true(START_UP, mapping is not None)
        return mapping if all_mapped else None
