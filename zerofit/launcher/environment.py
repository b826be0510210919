"""The variables that travel to every host, and those that tell a worker its place."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from zerofit.config.text import read_text
from zerofit.errors import ZerofitError
from zerofit.launcher.protocol import HostJob

_TRAVELLING = (
    *("MLFLOW", "MV2", "NCCL", "PYTHON", "UCX"),  # as under DeepSpeed's launcher
    *("FI_", "GLOO_", "OFI_NCCL_", "RDMAV_", "UCC_"),  # the network: EFA and Slingshot go through libfabric
    *("MKL_", "OMP_", "PYTORCH_", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "ZEROFIT_"),
    # Not all of CUDA_: each host has its own devices and paths.
    *("CUBLAS_WORKSPACE_CONFIG", "CUDA_DEVICE_MAX_CONNECTIONS", "CUDA_LAUNCH_BLOCKING", "NVIDIA_TF32_OVERRIDE"),
)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def _read_file(path: Path) -> dict[str, str]:
    variables = {}
    for number, line in enumerate(map(str.strip, read_text(path).split("\n")), 1):
        if not line or line.startswith("#"):
            continue
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if not (equals and _NAME.fullmatch(name)) or "\0" in value:
            # The line may hold a secret, so it is not quoted.
            raise ZerofitError(f"{path}, line {number}: is not KEY=VALUE. Correct it, or start it with #.")
        is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
        variables[name] = value[1:-1] if is_quoted else value
    return variables


def for_all_hosts(assignments: Sequence[str]) -> dict[str, str]:
    """Later sources win: this process's own, the home folder's file, the working folder's, and `--env`."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_TRAVELLING)}
    file = os.environ.get("DS_ENV_FILE", ".deepspeed_env")
    for path in (Path("~", file).expanduser(), Path(file)):
        variables |= _read_file(path) if os.path.isfile(path) and path.stat().st_size else {}  # noqa: PTH113
    for number, (name, equals, value) in enumerate((text.partition("=") for text in assignments), 1):
        if not _NAME.fullmatch(name):
            raise ZerofitError(f"--env number {number} does not start with a variable's name. Write KEY=VALUE or KEY.")
        if not equals and name not in os.environ:
            raise ZerofitError(f"--env {name}: that variable is not set here. Set it, or write {name}=VALUE.")
        variables[name] = value if equals else os.environ[name]
    if paths := variables.get("PYTHONPATH"):  # an agent starts in the home folder
        variables["PYTHONPATH"] = os.pathsep.join(str(Path(path).absolute()) for path in paths.split(os.pathsep))
    return variables


def of_worker(job: HostJob, local_rank: int) -> dict[str, str]:
    """DeepSpeed's names and torchrun's."""
    values: dict[str, object] = {
        "RANK ROLE_RANK": job.first_rank + local_rank,
        "WORLD_SIZE ROLE_WORLD_SIZE": job.world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE LOCAL_WORLD_SIZE": len(job.slots),
        "CROSS_RANK GROUP_RANK": job.node,
        "CROSS_SIZE GROUP_WORLD_SIZE": job.nodes,
        "ROLE_NAME": "default",
        "MASTER_ADDR": job.master_address,
        "MASTER_PORT": job.master_port,
        "TORCHELASTIC_RUN_ID": job.run_id,
        "TORCHELASTIC_RESTART_COUNT": job.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": True,  # tells torch that the store is already being served
    }
    return {name: str(value) for names, value in values.items() for name in names.split()}
