"""What a host has to share among its workers."""

import itertools
import math
import os
import re
import shutil
import subprocess
from pathlib import Path

import psutil

from zerofit.launcher import cgroups

_CPUS = Path("/sys/devices/system/cpu")
_DEVICE = re.compile(r"[0-9]+|(GPU|MIG)-.+")


def usable_cores() -> int:
    """Physical cores, within this process's affinity and the quota of a container or a scheduler."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = allowed * (psutil.cpu_count(logical=False) or logical) // logical
    return max(min([cores, *map(math.ceil, cgroups.cpu_quotas())]), 1)


def share_cores(workers: int) -> list[set[int]]:
    """Each worker's logical CPUs: neighbouring physical cores, with their siblings."""
    cores: dict[tuple[int, int], set[int]] = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1):
        cores.setdefault(_place_of(cpu), set()).add(cpu)
    ordered = [cores[place] for place in sorted(cores)]
    starts = [len(ordered) * worker // workers for worker in range(workers + 1)]
    return [set().union(*ordered[start : max(stop, start + 1)]) for start, stop in itertools.pairwise(starts)]


def _place_of(cpu: int) -> tuple[int, int]:
    try:
        package, core = (
            int((_CPUS / f"cpu{cpu}/topology/{n}").read_text()) for n in ("physical_package_id", "core_id")
        )
    except (OSError, ValueError):
        return 0, cpu
    return package, core


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES names them: by number or by UUID."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        # CUDA stops at the first entry that is no device, such as -1.
        return list(itertools.takewhile(_DEVICE.fullmatch, map(str.strip, visible.split(","))))
    if not (program := shutil.which("nvidia-smi")):
        return []
    listed = subprocess.run([program, "--list-gpus"], capture_output=True, text=True, timeout=120)
    return [str(index) for index in range(sum(line.startswith("GPU ") for line in listed.stdout.splitlines()))]


def loopback_interface() -> str:
    return next((name for name in psutil.net_if_addrs() if name in ("lo", "lo0")), "lo")
