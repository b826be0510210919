"""How an agent is started on a host: directly, over ssh, or with srun. No route carries the user's text."""

import json
import math
import os
import shlex
import socket
import sys
from dataclasses import dataclass, field
from typing import Literal

import psutil

from zerofit.launcher.hosts import Host

# It reads the job's variables from its input, so the agent finds what the workers will find. It leaves the folder,
# where a file such as random.py would be imported in place of Python's.
_BOOTSTRAP = (
    "import json,os,sys;"
    "os.environ.update(json.loads(open(0,sys.argv[1],0,closefd=False).readline()));"
    "os.chdir(os.sep);"
    "os.execv(sys.executable,[sys.executable,*sys.argv[2:]])"
)
# These describe the tasks that the user had in mind. An agent's one task needs all that its host was given.
_PER_TASK = (
    "SLURM_CPUS_PER_GPU",
    "SLURM_CPUS_PER_TASK",
    "SLURM_GPU_BIND",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_NODE",
    "SLURM_GPUS_PER_SOCKET",
    "SLURM_GPUS_PER_TASK",
    "SLURM_NTASKS_PER_GPU",
    "SLURM_TRES_BIND",
    "SLURM_TRES_PER_TASK",
    "SRUN_CPUS_PER_TASK",
)


def first_line(variables: dict[str, str]) -> bytes:
    return json.dumps(variables).encode() + b"\n"


def local_addresses() -> set[str]:
    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}


def is_this_host(host: Host) -> bool:
    """By name alone: a look-up can take long, and an ssh alias is in no DNS."""
    own = socket.gethostname().lower()
    return not host.user and host.name.lower() in {"localhost", own, own.partition(".")[0], *local_addresses()}


@dataclass(frozen=True)
class Route:
    kind: Literal["ssh", "slurm", "local"] = "ssh"
    arguments: list[str] = field(default_factory=list)
    timeout: float = 60
    gpu_options: dict[str, list[str]] = field(default_factory=dict)
    """By host, for srun."""

    def is_direct(self, host: Host) -> bool:
        return self.kind == "local" or (self.kind == "ssh" and is_this_host(host))

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if self.kind != "slurm" or name not in _PER_TASK}

    def command(self, host: Host) -> list[str]:
        # A pipe on one host ends when its writer does, so a launcher that is only suspended costs no run.
        patience = 0 if self.is_direct(host) else self.timeout
        agent = [sys.executable, "-I", "-c", _BOOTSTRAP, "rb", "-m", "zerofit.launcher.agent", f"{patience:g}"]
        if self.is_direct(host):
            return agent
        if self.kind == "slurm":
            one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--whole", "--overlap", "--cpu-bind=none"]
            gpus = self.gpu_options.get(host.name, [])
            return ["srun", *one_task, *gpus, f"--nodelist={host.name}", *self.arguments, *agent]
        seconds = math.ceil(self.timeout)
        # ssh keeps the first value that it gets for an option.
        options = ["BatchMode=yes", "RemoteCommand=none", "ControlMaster=no"]
        options += [f"ConnectTimeout={seconds}", f"ServerAliveInterval={seconds}"]
        destination = f"{host.user}@{host.name}" if host.user else host.name
        ours = [word for option in options for word in ("-o", option)]
        return ["ssh", *self.arguments, "-T", *ours, "--", destination, f"exec {shlex.join(agent)}"]
