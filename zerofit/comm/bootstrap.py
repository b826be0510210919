"""Finding this process's place in the job, its device and its network interface."""

import atexit
import functools
import ipaddress
import os
import resource
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from zerofit.comm import slurm
from zerofit.comm.roll_call import wait_for_all_ranks
from zerofit.errors import ZerofitError


@dataclass(frozen=True)
class RankInfo:
    rank: int = 0
    size: int = 1
    local_size: int | None = 1


def find_rank_info() -> RankInfo:
    env = os.environ if "RANK" in os.environ and "WORLD_SIZE" in os.environ else slurm.place()
    if not env:
        return RankInfo()
    local_size = int(env["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in env else None
    return RankInfo(int(env["RANK"]), int(env["WORLD_SIZE"]), local_size)


def _set_rendezvous_address(info: RankInfo) -> None:
    slurm.export_rendezvous_address()
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ZerofitError(
            f"This is rank {info.rank} of {info.size}, but {' and '.join(missing)} is not set. "
            "Start the job with `zerofit launch`, torchrun or srun."
        )


def select_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    told, count = os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_LOCALID"), torch.cuda.device_count()
    if told is None or ("LOCAL_RANK" not in os.environ and find_rank_info().size == 1):
        return torch.device("cuda", torch.cuda.current_device())  # the script placed itself, or is alone
    index = int(told)
    if count == 1 and "SLURM_LOCALID" in os.environ:  # SLURM can show each task just its own GPU
        index = 0
    if index >= count:
        raise ZerofitError(
            f"This is process {index + 1} on a host with {count} GPUs. Start one process for each GPU, "
            "or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _interface_toward(host: str, one_host: bool) -> str | None:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # only looks up the route; nothing is sent
            local = probe.getsockname()[0]
    except OSError:
        return None
    interfaces = [
        (name, entry.address.split("%")[0])
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == family
    ]
    # Debian's /etc/hosts maps a host's own name to loopback, where the other hosts cannot reach it.
    if ipaddress.ip_address(local).is_loopback and not one_host:
        return next((name for name, ip in interfaces if not ipaddress.ip_address(ip).is_loopback), None)
    return next((name for name, ip in interfaces if ip == local), None)


@contextmanager
def reachable_gloo() -> Iterator[None]:
    """Groups made inside use the interface that routes to the first rank. gloo's own choice is often loopback."""
    info = find_rank_info()
    alone = info.size == 1 and not (dist.is_initialized() and dist.get_world_size() > 1)
    master = "127.0.0.1" if alone else os.environ.get("MASTER_ADDR")
    interface = None
    if master and "GLOO_SOCKET_IFNAME" not in os.environ:
        one_host = info.local_size == info.size or master in ("127.0.0.1", "localhost", "::1")
        interface = _interface_toward(master, one_host)
    if interface:
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ["GLOO_SOCKET_IFNAME"]


def _allow_connections(ranks: int) -> None:
    """Each gloo group has a socket for each other rank, and the usual limit is 1,024 open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = 1000 + 4 * ranks
    if soft != resource.RLIM_INFINITY and soft < needed:
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (needed if hard == resource.RLIM_INFINITY else min(needed, hard), hard)
        )


def ensure_process_group(device: torch.device, timeout: timedelta) -> None:
    if device.type == "cuda":
        # A gather and a reduction are in flight at once. Ranks could deadlock if their GPUs began them in other orders.
        os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")
    if dist.is_initialized():
        _allow_connections(dist.get_world_size())
    else:
        _start_process_group(device, timeout)
    export_sruns_place(device)


def export_sruns_place(device: torch.device) -> None:
    """Unless the ranks are not srun's tasks, but processes that those have spawned."""
    if slurm.place().get("WORLD_SIZE") == str(dist.get_world_size()):
        if dist.get_world_size() == 1:  # a lone task stays on the GPU that the script chose
            os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
        slurm.export_place()


def _start_process_group(device: torch.device, timeout: timedelta) -> None:
    info = find_rank_info()
    _allow_connections(info.size)
    if info.size > 1:
        _set_rendezvous_address(info)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    store = dist.HashStore() if info.size == 1 else _join_store(info, timeout)
    with reachable_gloo():
        dist.init_process_group(backend, timeout=timeout, rank=info.rank, world_size=info.size, store=store)
    atexit.register(_end_process_group)


def _join_store(info: RankInfo, timeout: timedelta) -> dist.Store:
    """The one that torch would open, but there rank 0 waits for the others without learning who they are."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    serves = info.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options = {"wait_for_workers": not serves, "multi_tenant": True, "use_libuv": os.environ.get("USE_LIBUV") != "0"}
    connect = functools.partial(dist.TCPStore, host, port, info.size, serves, timeout, **options)
    server = connect() if serves else None  # here, since a port that is taken is this rank's own error
    store = wait_for_all_ranks(lambda: server or connect(), "start", info.rank, info.size, timeout)
    return dist.PrefixStore("default_pg", store)


def _end_process_group() -> None:
    # After a fatal error the other ranks will not join NCCL's shutdown, and waiting for them would hide it.
    if dist.is_initialized() and not (hasattr(sys, "last_value") and torch.cuda.is_initialized()):
        dist.destroy_process_group()
