"""The limits that Linux's control groups put on this process. A limit on any group above its own binds it too:
SLURM limits the job, and runs the process in job/step/task below it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PROCESS = Path("/proc/self")
# The limit, the usage, and the prefix in memory.stat of the figures that include the groups below: v2, then v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


class MemoryLimit(NamedTuple):
    total: int
    used: int
    """By the whole group, without the file pages that can be dropped."""


def _lines_of(name: str) -> list[str]:
    try:
        return (_PROCESS / name).read_text(errors="replace").splitlines()
    except OSError:  # not Linux
        return []


def _path(field: str) -> PurePosixPath:
    """mountinfo writes a space or a backslash in octal."""
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _folders(controller: str) -> Iterator[Path]:
    """Of this process's group and of those above it, as far as they are mounted."""
    own = {}
    for _, controllers, path in (line.split(":", 2) for line in _lines_of("cgroup")):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for fields in map(str.split, _lines_of("mountinfo")):
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind not in own or (kind == "cgroup" and controller not in options):
            continue
        # A container may have only its own part of the tree mounted.
        root, mount_point = _path(fields[3]), _path(fields[4])
        if own[kind].is_relative_to(root) and ".." not in (below := own[kind].relative_to(root)).parts:
            yield from (Path(mount_point, group) for group in (below, *below.parents))


def memory_limits() -> list[MemoryLimit]:
    limits = []
    for folder in _folders("memory"):
        for limit, usage, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError, KeyError):  # the other version's files, or "max"
                total = int((folder / limit).read_text())
                statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                droppable = sum(int(statistics[prefix + name]) for name in ("active_file", "inactive_file"))
                # v1 also tells the least limit above, where a container cannot look.
                total = min(total, int(statistics.get("hierarchical_memory_limit", total)))
                limits.append(MemoryLimit(total, int((folder / usage).read_text()) - droppable))
    return limits


def cpu_quotas() -> list[float]:
    """In cores."""
    quotas = []
    for folder in _folders("cpu"):
        for names in _QUOTA_FILES:
            with contextlib.suppress(OSError, ValueError):  # the other version's files, or "max"
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:
                    quotas.append(quota / period)
    return quotas
