"""A claim is a file that tells other jobs what a process is doing in a folder. It needs no locks.

Where two jobs must not act at once, each first makes its own claim and then looks for the other's. At least one of
them sees the other.
"""

import contextlib
import json
import os
import secrets
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from zerofit.checkpoint.format import names

SILENT_SECONDS = 3600
"""A process on another host cannot be seen. It counts as dead when it has written nothing for this long."""

_held: set[str] = set()


def new_serial(at_least: int = 0) -> int:
    """The time, unless a clock has gone back. The random part keeps two jobs apart even then."""
    return max(time.time_ns(), at_least) + secrets.randbelow(1 << 20)


def _process_table() -> list[str]:
    """Where this process's id means something. Containers and hosts may have the same name."""
    table = [socket.gethostname()]
    with contextlib.suppress(OSError):
        table.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        table.append(str(Path("/proc/self/ns/pid").readlink()))
    return table


class Claim:
    """Raises FileExistsError if another process has made it."""

    def __init__(self, folder: Path, purpose: names.Purpose, serial: int) -> None:
        self.path = folder / names.claim_name(purpose, serial)
        file = self.path.open("x")
        _held.add(self.path.name)
        try:
            with file:
                json.dump({"processes": _process_table(), "pid": os.getpid()}, file)
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            self.release()
            raise

    def abandon(self) -> None:
        """Leaves it for the next save to clean up after."""
        _held.discard(self.path.name)

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
        self.abandon()


def is_silent(paths: Iterable[Path]) -> bool:
    try:
        return all(time.time() - path.stat().st_mtime > SILENT_SECONDS for path in paths)
    except OSError:
        return False


def is_abandoned(claim: Path, serial: int) -> bool:
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # it may not be written yet
        owner = json.loads(claim.read_bytes())
        if owner["processes"] == _process_table():
            return claim.name not in _held if owner["pid"] == os.getpid() else not psutil.pid_exists(owner["pid"])
    return is_silent([claim]) and is_silent(claim.parent.glob(f"*{serial:016x}*"))


def live_claims(folder: Path, purpose: names.Purpose) -> list[Path]:
    """Removes the others, so it is for claims that leave nothing else to clean up."""
    live = []
    for claim, serial in names.claims_in(folder, purpose).items():
        if is_abandoned(claim, serial):
            claim.unlink(missing_ok=True)
        else:
            live.append(claim)
    return live
