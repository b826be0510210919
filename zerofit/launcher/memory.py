"""How much memory a host has left, and how much a process holds."""

import contextlib
from pathlib import Path

import psutil

from zerofit.launcher import cgroups


def total_host_bytes() -> int:
    """Within the limits of a container or a scheduler."""
    return min([psutil.virtual_memory().total, *(limit.total for limit in cgroups.memory_limits())])


def free_host_bytes() -> int:
    """Within the limits of a container or a scheduler."""
    left = (max(limit.total - limit.used, 0) for limit in cgroups.memory_limits())
    return min([psutil.virtual_memory().available, *left])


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
