"""One rank's swap file. It never has a name, so no other job can see it, and it is gone after any exit."""

import contextlib
import fcntl
import os
import tempfile
import weakref
from pathlib import Path
from typing import IO

from torch import Tensor

from zerofit.device import Transfer
from zerofit.errors import ZerofitError
from zerofit.ops.file_io import END_OF_FILE, FileQueue
from zerofit.zero.plan.layout import SECTOR, round_up


def whole_sectors(size: int) -> int:
    return round_up(size, SECTOR)


def _close(queue: FileQueue, file: IO[bytes], _in_flight: dict[Transfer, Tensor]) -> None:
    queue.close()
    file.close()


class SwapFile:
    def __init__(self, folder: Path, queue: FileQueue) -> None:
        self._folder, self._queue = folder, queue
        self._in_flight: dict[Transfer, Tensor] = {}
        try:
            file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError as error:
            queue.close()
            raise ZerofitError(
                f"nvme_path {folder} cannot be written ({error.strerror}). Name a writable folder on a local disk."
            ) from None
        # The threads must stop before the memory that they work on is freed.
        self._finalize = weakref.finalize(self, _close, queue, file, self._in_flight)
        self.descriptor = file.fileno()
        self._size = self._used = 0
        self.bytes_read = self.bytes_written = 0
        self.is_direct = self._set_direct(True)

    def _set_direct(self, direct: bool) -> bool:
        """Gives whether the file system allows it."""
        with contextlib.suppress(AttributeError, OSError):
            flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL) & ~os.O_DIRECT
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT if direct else flags)
            return True
        return False

    def reserve(self, size: int) -> None:
        """So that a full disk shows now, and not in the middle of an update."""
        if size > self._size:
            try:
                self._set_direct(False)  # where the file system has no fallocate, glibc writes single bytes
                os.posix_fallocate(self.descriptor, self._size, size - self._size)
            except OSError as error:
                raise ZerofitError(
                    f"nvme_path {self._folder} has no room for a swap file of {size / 2**20:,.1f} MiB "
                    f"({error.strerror}). Free some space, or name another folder."
                ) from None
            self._size = size
            self._set_direct(self.is_direct)

    def claim(self, size: int) -> int:
        """The offset of a new extent."""
        offset, self._used = self._used, self._used + whole_sectors(size)
        self.reserve(self._used)
        return offset

    def start(self, offset: int, memory: Tensor, *, writes: bool) -> Transfer:
        wait = self._queue.submit(self.descriptor, offset, memory, writes=writes)
        if writes:
            self.bytes_written += memory.nbytes
        else:
            self.bytes_read += memory.nbytes

        def finish() -> None:
            error, size = wait(), self._in_flight.pop(transfer).nbytes
            if error:
                cause = "the file ended early" if error == END_OF_FILE else os.strerror(error)
                raise ZerofitError(
                    f"The swap file in {self._folder} could not be {'written' if writes else 'read'} ({cause}), so "
                    "this engine's state is no longer whole. Check the disk, and start again from a checkpoint."
                )
            if not self.is_direct:  # the page cache would hold in memory what is meant to be out of it
                if writes:
                    os.fdatasync(self.descriptor)
                os.posix_fadvise(self.descriptor, offset, size, os.POSIX_FADV_DONTNEED)

        transfer = Transfer(finish)
        self._in_flight[transfer] = memory
        return transfer

    def close(self) -> None:
        for transfer in list(self._in_flight):
            with contextlib.suppress(ZerofitError):
                transfer.wait()
        self._finalize()
