"""Times each kind of move on all ranks at once, as a step would make it."""

import contextlib
import statistics
from collections.abc import Callable
from pathlib import Path

import torch

from zerofit.autotuning.findings import Rates
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.comm.mesh import Mesh
from zerofit.comm.transports.base import Transport
from zerofit.comm.transports.shared import SharedTransport
from zerofit.config import Config
from zerofit.config.mesh import SHARD_AXES, MeshShape
from zerofit.device import Device, allocate
from zerofit.engine.build.placement import file_queue
from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel
from zerofit.zero.plan.layout import SECTOR, round_up
from zerofit.zero.storage.swap import SwapFile

_ACTIVITY = "measuring the network"
_LARGEST_BYTES = 1 << 26
# Pointing a parameter at its gathered weights and away again, with the hooks around that. It is Python's time.
_REBIND_SECONDS = 60e-6


class _Bench:
    def __init__(self, model: ShardedModel, gauge: Gauge, size: int) -> None:
        self._model, self._gauge, self._size = model, gauge, size
        self._device = model.world.device

    def _time(self, action: Callable[[], object], repeats: int = 3) -> float:
        action()
        self._model.control.barrier(_ACTIVITY)
        seconds = []
        for _ in range(repeats):
            start = self._gauge.now()
            action()
            seconds.append(self._gauge.now() - start)
        return statistics.median(seconds)

    def copy(self, device: torch.device) -> float:
        source, target = (allocate(self._size, torch.float32, device).zero_() for _ in range(2))
        return self._time(lambda: target.add_(source)) / (3 * source.nbytes)

    def host(self, device: Device) -> float:
        there, here = device.allocate_host(self._size, torch.float32, pinned=True), self._new(self._size)
        out, back = (
            self._time(lambda: device.copy(there, here).wait()),
            self._time(lambda: device.copy(here, there).wait()),
        )
        return (out + back) / (2 * here.nbytes)

    def disk(self, folder: Path, config: Config) -> float:
        """0 where the folder cannot be used."""
        memory, swap = self._model.tiers.device.allocate_host(self._size, torch.float32, pinned=False).zero_(), None
        with contextlib.ExitStack() as exits:
            with contextlib.suppress(ZerofitError):
                opened = SwapFile(folder, file_queue(config))
                exits.callback(opened.close)
                opened.reserve(memory.nbytes)
                swap = opened
            if not self._model.control.all_true(_ACTIVITY, swap is not None) or not swap:
                return 0.0
            seconds = self._time(lambda: swap.start(0, memory, writes=True).wait())
            seconds += self._time(lambda: swap.start(0, memory, writes=False).wait())
        return seconds / (2 * memory.nbytes)

    def _new(self, size: int) -> torch.Tensor:
        return allocate(size, torch.float32, self._device).zero_()

    def _gather(self, transport: Transport, full: torch.Tensor) -> Callable[[], None]:
        return transport.all_gather(full, full.chunk(transport.link.size)[transport.link.rank], _ACTIVITY)

    def network(self, transport: Transport) -> dict[str, float]:
        full = transport.allocate(self._size, torch.float32, self._device).zero_()
        sent = self._size - self._size // transport.link.size
        inbox = self._new(sent) if transport.needs_inbox and not isinstance(transport, SharedTransport) else None
        latency = self._time(lambda: self._gather(transport, full[: 32 * transport.link.size])(), repeats=9)
        gather = self._time(lambda: self._gather(transport, full)())
        reduce = self._time(lambda: transport.reduce_scatter(full, inbox, lambda _: None, _ACTIVITY)())
        rates = {"gather": gather, "reduce": reduce}
        return {"collectives": latency} | {move: max(time - latency, 0) / (4 * sent) for move, time in rates.items()}

    def between(self, transport: Transport) -> float:
        values, ranks = self._new(self._size), transport.link.size
        return self._time(lambda: transport.all_reduce(values, _ACTIVITY)) / (2 * values.nbytes * (ranks - 1) / ranks)

    def overlap(self, transport: Transport) -> float:
        full, matrix = self._new(self._size), self._new(1 << (18 if self._device.type == "cpu" else 22))
        matrix = matrix.view(int(matrix.numel() ** 0.5), -1)
        alone = self._time(lambda: self._gather(transport, full)())
        count = 1 + round(min(2 * alone / self._time(lambda: matrix @ matrix), 1000))

        def compute() -> None:
            for _ in range(count):
                matrix @ matrix

        def both() -> None:
            wait = self._gather(transport, full)
            compute()
            wait()

        return min(max((alone + self._time(compute) - self._time(both)) / alone, 0.0), 1.0)


def measure_rates(model: ShardedModel, config: Config, gauge: Gauge, spare_bytes: int, folder: Path) -> Rates:
    """Call it on every rank, with the same `spare_bytes`."""
    world, device = model.world, model.tiers.device
    # Memory is slower for a buffer that outgrows the caches, so this is about as large as the model.
    wanted = min(sum(flat.layout.size for flat in model.table.flats) * 4, _LARGEST_BYTES, spare_bytes // 4)
    size = round_up(max(wanted, 1 << 20) // 4, SECTOR * world.size)
    bench = _Bench(model, gauge, size)
    copy = bench.copy(world.device)
    seconds = {"copy": copy, "update": copy, "rebinds": _REBIND_SECONDS, "disk": bench.disk(folder, config)}
    on_host, overlap, in_shared_memory = copy, 1.0, {}
    if device.has_host_tier:
        seconds["host"], on_host = bench.host(device), bench.copy(torch.device("cpu"))
    if world.size > 1:
        seconds |= bench.network(world.transport)
        overlap = bench.overlap(world.transport)
        if world.device.type == "cpu" and (shared := SharedTransport.open(world, [], [4 * size])):
            in_shared_memory = bench.network(shared)
    near, seconds["between"] = {}, seconds.get("reduce", 0.0)
    per_host, hosts_are_alike = world.count_neighbours()
    if hosts_are_alike and per_host < world.size and not per_host % (tensor := model.mesh.shape.tensor):
        by_host = MeshShape(replicate=world.size // per_host, shard=per_host // tensor, tensor=tensor)
        mesh = Mesh(world, by_host, [SHARD_AXES])
        near = bench.network(mesh.group(SHARD_AXES)) if per_host > tensor else {}
        seconds["between"] = bench.between(mesh.replicas(SHARD_AXES))
    return Rates(seconds, in_shared_memory, on_host, overlap, near)
