"""Makes a local folder refuse what clusters' file systems do, and lets a test act between the calls that change it."""

import contextlib
import errno
import fcntl
import os
import stat
from functools import partial
from pathlib import Path
from unittest import mock

DISK_CALLS = ("pwrite", "fsync", "rename", "replace", "mkdir", "unlink", "rmdir")


@contextlib.contextmanager
def in_place_of_os(**functions):
    with mock.patch.multiple(os, **functions), contextlib.ExitStack() as exits:
        accessor = getattr(Path, "_accessor", None)  # Python 3.10's pathlib has references of its own
        for name in filter(partial(hasattr, accessor), functions):
            exits.enter_context(mock.patch.object(accessor, name, functions[name]))
        yield


@contextlib.contextmanager
def before_disk_calls(action):
    """`action(name)` runs before each call that changes the disk."""

    def watched(name, original):
        def call(*arguments, **options):
            action(name)
            return original(*arguments, **options)

        return call

    with in_place_of_os(**{name: watched(name, getattr(os, name)) for name in DISK_CALLS}):
        yield


def at_disk_call(index, action, calls):
    """`action()` runs before the call of that number, and its own calls do not count. `calls` collects the others."""
    is_acting = False

    def count(name):
        nonlocal is_acting
        if not is_acting:
            calls.append(name)
            if len(calls) - 1 == index:
                is_acting = True
                action()
                is_acting = False

    return before_disk_calls(count)


def refuse(code, *_arguments, **_options):
    raise OSError(code, os.strerror(code))


@contextlib.contextmanager
def _object_store(*, renames_files):
    """It has no locks or links. It renames no folder and syncs none, and a file is written from front to back."""
    real = {name: getattr(os, name) for name in ("replace", "fsync", "pwrite")}

    def rename(source, target):
        return real["replace"](source, target) if renames_files and Path(source).is_file() else refuse(errno.ENOSYS)

    def fsync(descriptor):
        return refuse(errno.EINVAL) if stat.S_ISDIR(os.fstat(descriptor).st_mode) else real["fsync"](descriptor)

    def pwrite(descriptor, data, offset):
        is_at_end = offset == os.fstat(descriptor).st_size
        return real["pwrite"](descriptor, data, offset) if is_at_end else refuse(errno.EINVAL)

    missing = partial(refuse, errno.ENOSYS)
    with (
        in_place_of_os(rename=rename, replace=rename, fsync=fsync, pwrite=pwrite),
        in_place_of_os(link=missing, symlink=missing),
        mock.patch.multiple(fcntl, flock=missing, lockf=missing),
    ):
        yield


FILE_SYSTEMS = {
    "local": contextlib.nullcontext,
    "gcsfuse": partial(_object_store, renames_files=True),
    "Mountpoint": partial(_object_store, renames_files=False),
}
