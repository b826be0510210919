"""What the benchmarks share: jobs, memory, timing and tables."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

MIB = 2**20


@contextmanager
def removing_deepspeeds_buffers() -> Iterator[None]:
    """On CPUs, DeepSpeed leaves 66 MiB of shared memory behind for each rank, which later jobs would lack."""
    folder, pattern = Path("/dev/shm"), f"deepspeed_allreduce_buffer_{os.getuid()}_*"
    earlier = set(folder.glob(pattern))
    try:
        yield
    finally:
        for path in set(folder.glob(pattern)) - earlier:
            path.unlink(missing_ok=True)


def run_job(script: str, job: dict[str, Any], environment: dict[str, str], under: Sequence[str] = ()) -> dict[str, Any]:
    """Starts the script's ranks, which call `join_job`, and gives what they pass to `finish_job`."""
    # DeepSpeed looks for ninja on the PATH.
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **environment}
    if job["device"] == "cpu":
        environment |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder, removing_deepspeeds_buffers():
        result = Path(folder, "result.json")
        launch = [*under, sys.executable, "-m", "zerofit", "launch", "-n", str(job["ranks"])]
        command = [*launch, str(Path(__file__).with_name(script)), json.dumps(job | {"result": str(result)})]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        if not result.exists():
            raise SystemExit(f"{job} failed:\n{ran.stdout[-2000:]}{ran.stderr[-4000:]}")
        measured: dict[str, Any] = json.loads(result.read_text())
        return measured


def behind_a_link(gbit: int | None) -> list[str]:
    """For `run_job`: a network namespace, whose loopback carries this much for all ranks together."""
    limit = f"tc qdisc add dev lo root tbf rate {gbit}gbit burst 256kb latency 200ms" if gbit else "true"
    return ["unshare", "--net", "--map-root-user", "sh", "-c", f'ip link set lo up && {limit} && exec "$@"', "sh"]


def sent_so_far() -> int:
    """By all ranks, as the namespace's loopback counts it."""
    dist.barrier()
    lines = map(str.split, Path("/proc/net/dev").read_text().splitlines())
    count = next(int(fields[1]) for fields in lines if fields[0] == "lo:")
    dist.barrier()
    return count


def join_job() -> tuple[dict[str, Any], torch.device]:
    job, device = json.loads(sys.argv[1]), torch.device("cpu")
    if job["device"] == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return job, device


def finish_job(job: dict[str, Any], measured: dict[str, Any]) -> None:
    if dist.get_rank() == 0:
        Path(job["result"]).write_text(json.dumps(measured))
    dist.destroy_process_group()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def resident_bytes(pid: int) -> int:
    """Anonymous and shared memory, a shared page counting as this process's part of it. Libraries are left out."""
    fields = (line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return 1024 * sum(int(field[1]) for field in fields if field[0] in ("Pss_Anon:", "Pss_Shmem:"))


class Peak:
    """The most memory that is used from now on. CUDA counts it; on the CPU a thread calls `read` every so often."""

    def __init__(self, device: torch.device, read: Callable[[], int], seconds: float) -> None:
        self._device, self._peak, self._done = device, 0, threading.Event()
        self._sampler = threading.Thread(target=self._sample, args=(read, seconds))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            self._sampler.start()

    def _sample(self, read: Callable[[], int], seconds: float) -> None:
        while not self._done.wait(seconds):
            self._peak = max(self._peak, read())

    def stop(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        self._done.set()
        self._sampler.join()
        return self._peak


class PeakMemory:
    """The peak of all ranks' memory together. On the CPU, rank 0 samples it, which slows the steps."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._peak: Peak | None = None

    def start(self) -> None:
        pids = [0] * dist.get_world_size()
        if self._device.type == "cpu":
            dist.all_gather_object(pids, os.getpid())
        if self._device.type == "cuda" or dist.get_rank() == 0:
            self._peak = Peak(self._device, lambda: sum(map(resident_bytes, pids)), 0.01)

    def stop(self) -> int:
        total = torch.tensor(self._peak.stop() if self._peak else 0, device=self._device)
        dist.all_reduce(total)
        return int(total)


def alternate(functions: dict[str, Callable[[], object]], repeats: int) -> dict[str, list[float]]:
    """Seconds for each call. The functions take turns, so that a slow minute hits all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(repeats + 1):
        for name, function in functions.items():
            start = time.perf_counter()
            function()
            seconds[name].append(time.perf_counter() - start)
    return {name: times[1:] for name, times in seconds.items()}


def with_spread(values: Sequence[float], digits: int = 2) -> str:
    low, _, high = statistics.quantiles(values, n=4)
    return f"{statistics.median(values):.{digits}f} ({low:.{digits}f}-{high:.{digits}f})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def publish(folder: Path, name: str, text: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text + "\n")
    print(text)
