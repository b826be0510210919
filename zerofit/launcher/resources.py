"""What a host has to share among its workers."""

import math
import os
import shutil
import subprocess
from pathlib import Path

import psutil


def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = allowed * (psutil.cpu_count(logical=False) or logical) // logical
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        cores = min(cores, math.ceil(int(quota) / int(period)))
    except (OSError, ValueError):
        pass  # no container, or one whose quota is "max"
    return max(cores, 1)


def count_gpus() -> int:
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in visible.split(",") if name.strip() not in ("", "-1")])
    if not (program := shutil.which("nvidia-smi")):
        return 0
    listed = subprocess.run([program, "--list-gpus"], capture_output=True, text=True)
    return sum(line.startswith("GPU ") for line in listed.stdout.splitlines())


def loopback_interface() -> str:
    return next((name for name in psutil.net_if_addrs() if name in ("lo", "lo0")), "lo")
