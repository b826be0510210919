"""This process's connections to the other ranks, which all its engines share."""

import atexit
import socket
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, ClassVar

import torch
import torch.distributed as dist

from zerofit import torch_internals
from zerofit.comm.bootstrap import ensure_process_group, find_rank_info, select_device
from zerofit.comm.link import Link, destroy_group
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.comm.transports.base import PairwiseTransport, Transport
from zerofit.config.parallel import MeshShape
from zerofit.errors import RankError, ZerofitError

_WARM_UP_ELEMENTS = 1 << 23


class World:
    """One engine's loss can flow through another, so all collectives of a process need one order."""

    _of_process_group: ClassVar["weakref.WeakKeyDictionary[Any, World]"] = weakref.WeakKeyDictionary()

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        self.link = Link(timeout)
        self.rank, self.size = self.link.rank, self.link.size
        self.sequencer = Sequencer(self.link)
        self.models: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The sharded models of this process, by the number that `join` gave out."""
        self.loose: Any = None
        """The parameters that are sharded outside any engine."""
        self._joined = self._users = 0
        self._device_groups: list[Any] = []
        self._meshes: dict[MeshShape, Mesh] = {}
        # gloo lets a rank go on while a peer is still connecting. If it then hung up, that peer would see only a
        # closed socket, and not the error that both are about to raise.
        self.sequencer.meet("zerofit.initialize()")
        self.transport = self._open_transport()
        atexit.register(self._at_exit)

    def _open_transport(self) -> Transport:
        if self.device.type == "cpu" or self.size == 1:
            return PairwiseTransport(self.link)
        self._device_groups = [torch_internals.new_nccl_group(self.link.timeout) for _ in range(2)]
        transport = Transport(self.link, *self._device_groups)
        self._connect(transport)
        return transport

    def _connect(self, transport: Transport) -> None:
        """NCCL connects on an operation's first use, which should not happen with another group's kernels in flight."""
        size = transport.link.size
        whole = torch.zeros(size, _WARM_UP_ELEMENTS // size, device=self.device)
        transport.all_gather(whole.view(-1), whole[transport.link.rank], "connecting")()
        torch.cuda.synchronize(self.device)
        transport.reduce_scatter(whole.view(-1), None, lambda _: None, "connecting")()
        torch.cuda.synchronize(self.device)
        for addend in (whole, whole[0, :4]):  # NCCL adds up a small tensor over a tree, which has buffers of its own
            transport.all_reduce(addend, "connecting")
            torch.cuda.synchronize(self.device)

    def connect_pairs(self, transport: Transport) -> None:
        """Only for those who need `swap_parts`, since NCCL keeps buffers for each pair."""
        if self.device.type == "cuda" and transport.link.size > 1:
            received, sent = torch.zeros(2, transport.link.size * 1024, device=self.device)
            transport.swap_parts(received, sent, "connecting")()
            torch.cuda.synchronize(self.device)

    def _new_group(self, ranks: list[int]) -> Any:
        if self.device.type == "cpu":
            return self.link.new_group(ranks)
        group = torch_internals.new_nccl_group(self.link.timeout, ranks)
        self._device_groups += [group] if self.rank in ranks else []
        return group

    def mesh(self, shape: MeshShape) -> Mesh:
        """Call it on every rank."""
        if shape not in self._meshes:
            self._meshes[shape] = mesh = Mesh(shape, self.transport, self.device, self._new_group)
            for transport in (mesh.replicas, mesh.shards, mesh.tensor):
                if self.device.type == "cuda" and not mesh.is_flat and transport.link.size > 1:
                    self._connect(transport)
            self.sequencer.meet("zerofit.initialize()")  # as in __init__, no rank may still be connecting
        return self._meshes[shape]

    def add_up(self, values: torch.Tensor, activity: str) -> list[float]:
        """Call it on every rank. The sums over all ranks, for which the host waits for the device."""
        self.transport.all_reduce(values, activity)
        if self.device.type == "cuda" and self.size > 1:
            self.link.wait_for_device(torch.cuda.current_stream(self.device).record_event().query, activity)
        return values.tolist()

    def count_neighbours(self) -> tuple[int, bool]:
        """Call it on every rank. The ranks on this host, and whether every host has as many."""
        place = find_rank_info()
        counts = self.sequencer.meet("zerofit.initialize()", place.size == self.size and place.local_size).values()
        if all(counts) and place.local_size:
            return place.local_size, len(counts) == 1
        # The launcher has not said, so each rank sends its host's name: a message that grows with the world.
        names = self.sequencer.meet("zerofit.initialize()", [socket.gethostname(), self.rank]).values()
        hosts = Counter(host for host, _ in names)
        return hosts[socket.gethostname()], len(set(hosts.values())) == 1

    @classmethod
    def join(cls, timeout_seconds: float, exchange_intents: bool) -> tuple["World", int]:
        """The shared world, and a number for the new engine that is the same on all ranks."""
        timeout, device = timedelta(seconds=timeout_seconds), select_device()
        ensure_process_group(device, timeout)
        world = cls._of_process_group.get(dist.group.WORLD)
        if world is None or world.link.failure or not world._users:
            world = cls._of_process_group[dist.group.WORLD] = cls(device, timeout)
        world.link.timeout = timeout
        world.sequencer.exchanges_intents |= exchange_intents
        world._joined += 1
        world._users += 1
        return world, world._joined

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """At start-up, around a check that ranks can answer differently: if one refuses, all do."""
        try:
            yield
        except ZerofitError as error:
            self.sequencer.meet("zerofit.initialize()", str(error))
            raise
        for rank, refusal in self.sequencer.meet("zerofit.initialize()").items():
            if refusal:
                raise RankError(f"Rank {rank} refused to start: {refusal}")

    def leave(self, number: int) -> None:
        """While an error is being handled it waits for no other rank, so it is safe in a `finally`."""
        self.models.pop(number, None)
        self.sequencer.forget_scripts()
        self._users -= 1
        error = sys.exc_info()[1]
        if self._users:
            if error:
                self.link.leave_word(error)
            return
        atexit.unregister(self._at_exit)
        self._hang_up(error)
        if self._of_process_group.get(dist.group.WORLD or self) is self:
            del self._of_process_group[dist.group.WORLD]
        for group in self._device_groups:
            destroy_group(group)
        self.link.close()
        self._meshes.clear()
        self._device_groups = self.transport = None  # type: ignore[assignment]

    def _at_exit(self) -> None:
        if dist.is_initialized():
            self._hang_up(getattr(sys, "last_value", None))

    def _hang_up(self, error: BaseException | None) -> None:
        if error:
            self.link.leave_word(error)
        self.link.hang_up()
        if self._device_groups and (error or self.link.failure):
            # NCCL's orderly shutdown is a collective, which the other ranks will not join.
            torch_internals.abort_nccl_groups(self._device_groups, self.device)
