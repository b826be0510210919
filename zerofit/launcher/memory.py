"""How much memory a host has left, and how much a process holds."""

import contextlib
from pathlib import Path

import psutil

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


def free_host_bytes() -> int:
    """Within the container's limit, if there is one."""
    free = psutil.virtual_memory().available
    for limit, usage, statistics, *droppable in _CGROUP_FILES:
        with contextlib.suppress(OSError, ValueError, KeyError):
            entries = dict(line.split() for line in (_CGROUP / statistics).read_text().splitlines())
            used = int((_CGROUP / usage).read_text()) - sum(int(entries[name]) for name in droppable)
            free = min(free, int((_CGROUP / limit).read_text()) - used)
    return free


def resident_bytes(pid: int | str = "self", *, peak: bool = False) -> int:
    """RSS, or its peak since the process began. 0 for a process that has ended."""
    with contextlib.suppress(OSError):
        fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        # Sandboxes such as gVisor keep no peak.
        return 1024 * int(fields.get("VmHWM" if peak and "VmHWM" in fields else "VmRSS", "0").split()[0])
    return 0


class MemoryWatch:
    """Finds the workers that must go: those over the limit, or the largest when the host is about to run out."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._reserve = min(free_host_bytes() // 20, 2**32)

    def offenders(self, pids: dict[int, int]) -> dict[int, int]:
        """By rank, with each one's peak."""
        peaks = {rank: resident_bytes(pid, peak=True) for rank, pid in pids.items()}
        limit = max(peaks.values()) - 1 if peaks and free_host_bytes() < self._reserve else self._limit
        return {rank: peak for rank, peak in peaks.items() if peak > limit > 0}
