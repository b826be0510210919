"""A save is written into a hidden folder, and becomes a checkpoint with one rename."""

import contextlib
import fcntl
import os
import shutil
from pathlib import Path

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.format.manifest import MANIFEST

_PREFIX = ".zerofit-staging-"


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_synced(path: Path, text: str) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())


def _lock(folder: Path) -> int | None:
    """A descriptor that holds the lock, or None if a live process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError:
        pass  # a file system without locks
    return descriptor


class Staging:
    """The rank that makes the folder *leads*: it alone publishes there. So each file system has one leader."""

    def __init__(self, directory: Path, serial: int) -> None:
        self._directory, self._serial = directory, serial
        self.folder = directory / f"{_PREFIX}{serial:016x}"
        self._lock: int | None = None
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            sync_folder(directory.parent)
        try:
            self.folder.mkdir()
        except FileExistsError:
            self.leads = False
            return
        self.leads, self._lock = True, _lock(self.folder)
        self._remove_what_killed_saves_left()

    def _remove_what_killed_saves_left(self) -> None:
        for folder in set(self._directory.glob(f"{_PREFIX}*")) - {self.folder}:
            with contextlib.suppress(OSError):
                if (lock := _lock(folder)) is not None:
                    shutil.rmtree(folder, ignore_errors=True)
                    os.close(lock)

    def publish(self, tag: str, manifest: str) -> None:
        target = self._directory / tag
        folders.check_can_hold(target)
        write_synced(self.folder / MANIFEST, manifest)
        sync_folder(self.folder)
        if not target.exists():
            self.folder.rename(target)
            sync_folder(self._directory)
            return
        # A folder cannot replace another atomically, but a manifest can.
        for shard in folders.shards_in(self.folder):
            shard.rename(target / shard.name)
        sync_folder(target)
        (self.folder / MANIFEST).replace(target / MANIFEST)
        sync_folder(target)

    def mark_latest(self, tag: str) -> None:
        self.folder.mkdir(exist_ok=True)
        write_synced(self.folder / folders.LATEST, tag)
        (self.folder / folders.LATEST).replace(self._directory / folders.LATEST)
        sync_folder(self._directory)

    def remove_replaced_shards(self, tag: str) -> None:
        for shard, serial in folders.shards_in(self._directory / tag).items():
            if serial != self._serial:
                shard.unlink()

    def close(self) -> None:
        if self.leads:
            shutil.rmtree(self.folder, ignore_errors=True)
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
