"""`deepspeed.comm`, as far as it is not torch.distributed itself."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from zerofit.comm.bootstrap import ensure_process_group, export_sruns_place, find_rank_info, select_device
from zerofit.comm.ordering.sequencer import Needs
from zerofit.comm.world import World
from zerofit.config.zero import CommunicationConfig
from zerofit.errors import ZerofitError

_held: list[World] = []


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """The backend follows the device: NCCL on a GPU, and gloo on the CPU."""
    device, timeout = select_device(), timeout or timedelta(seconds=CommunicationConfig().timeout_seconds)
    if not dist.is_initialized() and (init_method or rank >= 0):
        dist.init_process_group(dist_backend, init_method, timeout, world_size, rank)
    elif not dist.is_initialized():
        _join_the_launchers_ranks(device, timeout, distributed_port)
    # DeepSpeed's scripts read these variables from here on, however they were started.
    export_sruns_place(device)
    if dist.get_world_size() == 1:
        for name, value in {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": device.index or 0}.items():
            os.environ.setdefault(name, str(value))


def _join_the_launchers_ranks(device: torch.device, timeout: timedelta, port: int) -> None:
    if int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > find_rank_info().size:
        raise ZerofitError(
            "mpirun has started this job, and zerofit does not ask MPI for the ranks. Use `zerofit launch`, or set "
            "RANK, LOCAL_RANK, WORLD_SIZE and MASTER_ADDR."
        )
    if "SLURM_STEP_NODELIST" not in os.environ and find_rank_info().size > 1:
        os.environ.setdefault("MASTER_PORT", str(port))
    ensure_process_group(device, timeout)


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID", "0"))


def get_world_group() -> Any:
    return dist.group.WORLD


def held_world(timeout_seconds: Any = None) -> World:
    """Sharded weights outlive any one engine here, so the connections stay open until the process ends."""
    if not _held or _held[0].link.failure or not dist.is_initialized():
        init_distributed()
        section = CommunicationConfig(timeout_seconds=timeout_seconds)
        _held[:] = World.join(section.timeout_seconds, Needs(exchanges_intents=False))[:1]
        _held[0].ranks_leave_apart = True  # DeepSpeed's destroy() is for one rank, and Trainer's search uses it so
    return _held[0]
