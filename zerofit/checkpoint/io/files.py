"""Durable and atomic writes, with only the calls that object-store mounts have too."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_UNSUPPORTED = (errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, *_UNSUPPORTED):  # an object store has no folders to sync
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        sync_folder(folder.parent)


@contextlib.contextmanager
def open_synced(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_synced(path: Path, text: str) -> None:
    with open_synced(path) as file:
        file.write(text.encode())


def put_in_place(staged: Path, target: Path) -> None:
    """A reader finds the old `target` or the new one."""
    try:
        staged.replace(target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # Mountpoint for S3 renames nothing, but there an upload replaces a file only once it is complete.
        with staged.open("rb") as source, open_synced(target) as copy:
            shutil.copyfileobj(source, copy)
        staged.unlink()


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):  # on an object store it goes by itself
        folder.rmdir()
