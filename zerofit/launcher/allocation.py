"""What SLURM has given the job: its hosts, and the GPUs on each."""

import os
import re
import shutil
import subprocess
from collections import defaultdict

from zerofit.errors import ZerofitError
from zerofit.launcher.hosts import Host, host_named

# As `scontrol --details show job` prints them, for each set of nodes that got the same.
_NODES = re.compile(r"\sNodes=(\S+) CPU_IDs=\S* Mem=\S* GRES=(\S*)")
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)\(")
_ASKED_PER_NODE = re.compile(r"\sTresPerNode=(\S+)")


def _scontrol(*words: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(["scontrol", *words], capture_output=True, text=True)


def _names_in(nodes: str) -> list[str]:
    listed = _scontrol("show", "hostnames", "--", nodes)
    if listed.returncode or not listed.stdout.split():
        raise ZerofitError(f"scontrol cannot list the hosts in {nodes!r}: {listed.stderr.strip()} Pass --hostfile.")
    return listed.stdout.split()


def hosts() -> list[Host]:
    if not (nodes := os.environ.get("SLURM_JOB_NODELIST")):
        raise ZerofitError("This is not a SLURM allocation. Run it inside sbatch or salloc, or pass --hostfile.")
    if os.environ.get("SLURM_JOB_NUM_NODES") == "1" and os.environ.get("SLURMD_NODENAME") == nodes:
        return [host_named(nodes)]
    if not shutil.which("scontrol"):
        raise ZerofitError("This is a SLURM allocation, but scontrol is not on the PATH. Add it, or pass --hostfile.")
    return [host_named(name) for name in _names_in(nodes)]


def _job_record() -> str:
    """Empty where scontrol cannot be asked, as in a container."""
    job = os.environ.get("SLURM_JOB_ID")
    if not job or not shutil.which("scontrol"):
        return ""
    # One task of an array has the array's id, for which all tasks are listed.
    records = _scontrol("--details", "--oneliner", "show", "job", job).stdout.splitlines()
    return next((record for record in records if record.startswith(f"JobId={job} ")), "")


def gpu_options(names: list[str]) -> dict[str, list[str]]:
    """For each host with GPUs, the options of srun that give one task all of them.

    Left to itself, a step repeats the job's request: with --gpus-per-task it gets one task's GPUs, with --gpus it
    asks one node for the whole job's, and with only --exclusive it gets none.
    """
    record = _job_record()
    per_node = ",".join(_ASKED_PER_NODE.findall(record)).split(",")
    asked = [re.sub("^gres[:/]", "", entry) for entry in per_node if entry]
    if any(entry.partition(":")[0] == "gpu" for entry in asked):
        return {name: [f"--gres={','.join(asked)}", "--gpu-bind=none"] for name in names}
    counts = _gpus_in(record) if record else dict.fromkeys(names, int(os.environ.get("SLURM_GPUS_ON_NODE", 0)))
    are_equal, options = len(set(counts.values())) == 1, {}
    for name, count in counts.items():
        # SLURM refuses a type that the job did not name, and a --gres above what its smallest node has.
        if count and are_equal:
            options[name] = [f"--gres={','.join([f'gpu:{count}', *asked])}", "--gpu-bind=none"]
        elif count:
            options[name] = [f"--gpus={count}", *([f"--gres={','.join(asked)}"] if asked else []), "--gpu-bind=none"]
    return options


def _gpus_in(record: str) -> dict[str, int]:
    nodes_with: defaultdict[int, list[str]] = defaultdict(list)
    for nodes, gres in _NODES.findall(record):
        nodes_with[sum(map(int, _GPUS.findall(gres)))].append(nodes)
    return {name: count for count, nodes in nodes_with.items() for name in _names_in(",".join(nodes))}
