"""Whether a plan fits the device, the host and the disk."""

import contextlib
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import psutil

from zerofit.comm.bootstrap import find_place
from zerofit.device import Tier
from zerofit.zero.plan import Bytes

_CGROUP = Path("/sys/fs/cgroup")
# The limit, the usage, and the entry of memory.stat for file pages that can be dropped: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", "inactive_file", "active_file"),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_inactive_file",
        "total_active_file",
    ),
)


def size_text(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"


def free_host_bytes() -> int:
    """Within the container's limit, if there is one."""
    free = psutil.virtual_memory().available
    for limit, usage, statistics, *droppable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            entries = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            used = int((_CGROUP / usage).read_text()) - sum(int(entries[name]) for name in droppable)
            free = min(free, int((_CGROUP / limit).read_text()) - used)
    return free


def can_spare(size: int, ranks: int) -> bool:
    """Whether each rank on this host can take that many bytes, and leave half of the free memory."""
    return 2 * size * min(ranks, find_place().local_size or 8) < free_host_bytes()


def free_disk_bytes(folder: Path | None) -> int | None:
    return shutil.disk_usage(folder).free if folder and folder.is_dir() else None


@dataclass(frozen=True)
class Room:
    """The bytes that one rank can use. A device of None is the host's memory; a disk of None is not known."""

    device: int | None
    host: int
    disk: int | None

    def shortage(self, need: Bytes) -> str | None:
        """What does not fit, with its bytes by kind."""
        for tier, room in {"device": self.device, "host": self.host, "disk": self.disk}.items():
            kinds: Counter[str] = Counter()
            for (kind, its_tier), count in need.items():
                kinds[kind] += count * (self._where(its_tier) == tier)
            if room is not None and kinds.total() > room:
                listed = ", ".join(f"{kind} {size_text(count)}" for kind, count in kinds.items() if count)
                return f"needs {size_text(kinds.total())} on the {tier} ({listed}), but has {size_text(room)}"
        return None

    def _where(self, tier: Tier) -> Tier:
        return "host" if tier == "device" and self.device is None else tier
