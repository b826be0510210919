"""This process's connections to the other ranks, which all its engines share."""

import atexit
import socket
import sys
import weakref
from collections import Counter
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist

from zerofit import torch_internals
from zerofit.comm.bootstrap import ensure_process_group, find_rank_info, select_device
from zerofit.comm.link import GroupLink, Link, destroy_group
from zerofit.comm.ordering import user_collectives
from zerofit.comm.ordering.control import Control, FirstFailure
from zerofit.comm.ordering.sequencer import Needs, Sequencer
from zerofit.comm.transports.base import Transport
from zerofit.comm.transports.pairwise import PairwiseTransport
from zerofit.errors import RankError

START_UP = "zerofit.initialize()"
"""The name of every rendezvous before an engine exists."""

_WARM_UP_ELEMENTS = 1 << 23
# At its own deadline NCCL ends the process and names no rank, so the link's must come first.
_NCCL_GRACE = timedelta(seconds=30)


class _Host(NamedTuple):
    name: str
    rank: int  # so that the messages of one host's ranks do not merge


def _refusal(first: FirstFailure, own: Exception | None) -> Exception:
    return own or RankError(f"Rank {first.rank} refused to start: {first.failure.reason}")


class World:
    """Owns the link, the sequencer and every process group. It holds nothing that belongs to one engine.

    An engine joins it when it is built and leaves it when it is destroyed. The last to leave closes the connections.
    Call its methods on every rank.
    """

    _of_process_group: ClassVar["weakref.WeakKeyDictionary[Any, World]"] = weakref.WeakKeyDictionary()

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        self.device = device
        self.link = Link(timeout)
        self.rank, self.size = self.link.rank, self.link.size
        self.sequencer = Sequencer(self.link)
        self.control = Control(self.sequencer)
        self._joined = self._users = 0
        self.ranks_leave_apart = False
        """Whether some ranks may end an engine long before the others. Its needs then hold until the next begins."""
        self._left: list[int] = []
        self._device_groups: list[Any] = []
        self._transports: dict[tuple[tuple[int, ...], ...], dict[int, Transport]] = {}
        """For each way to divide the world, by the number of process groups that they use."""
        # gloo lets a rank go on while a peer is still connecting. If it then aborted, that peer would see only a
        # closed socket, and not the error that both are about to raise.
        self.control.barrier(START_UP)
        self.transport = self._open_transport()
        self._watch_user_collectives()
        atexit.register(self._at_exit)

    @classmethod
    def join(cls, timeout_seconds: float, needs: Needs) -> tuple["World", int]:
        """The shared world, and a number for the new engine that is the same on all ranks."""
        timeout, device = timedelta(seconds=timeout_seconds), select_device()
        ensure_process_group(device, timeout)
        world = cls._of_process_group.get(dist.group.WORLD)
        if world is None or world.link.failure or not world._users:
            world = cls._of_process_group[dist.group.WORLD] = cls(device, timeout)
        world.link.set_timeout(timeout)
        while world._left:
            world.sequencer.set_needs(world._left.pop(), None)
        world._joined += 1
        world._users += 1
        world.sequencer.set_needs(world._joined, needs)
        return world, world._joined

    def refusing_on_all_ranks(self) -> AbstractContextManager[None]:
        """At start-up, around a check that ranks can answer differently."""
        return self.control.raising_on_all_ranks(START_UP, _refusal)

    def add_up(self, values: torch.Tensor, activity: str) -> list[float]:
        """The sums over all ranks, for which the host waits for the device."""
        self.transport.all_reduce(values, activity)
        return self.to_host(values, activity)

    def to_host(self, values: torch.Tensor, activity: str) -> list[Any]:
        """A collective's result. If a rank has died meanwhile it raises, where `tolist` would wait in silence."""
        if self.device.type == "cuda" and self.size > 1:
            self.link.wait_for_device(torch.cuda.current_stream(self.device).record_event().query, activity)
        return values.tolist()

    def count_neighbours(self) -> tuple[int, bool]:
        """The ranks on this host, and whether every host has as many."""
        info = find_rank_info()
        told = info.local_size if info.size == self.size else None
        counts = self.control.all_gather(START_UP, told).values()
        if told and all(counts):
            return told, len(counts) == 1
        # The launcher has not said, so each rank sends its host's name: a message that grows with the world.
        mine = _Host(socket.gethostname(), self.rank)
        hosts = Counter(host.name for host in self.control.all_gather(START_UP, mine).values())
        return hosts[mine.name], len(set(hosts.values())) == 1

    def _watch_user_collectives(self) -> None:
        if self.size > 1:
            own_groups = self.link.groups, self._device_groups
            user_collectives.watch(
                self.sequencer, self.link, lambda group: any(group in groups for groups in own_groups)
            )

    # Groups

    def group(self, partition: list[list[int]], *, shards: bool = False, apart: bool = False) -> Transport:
        """The transport of this rank's group, where `partition` divides the world.

        A group that `shards` weights gathers and reduces at once. One that is `apart` never queues behind those.
        """
        members = next(ranks for ranks in partition if self.rank in ranks)
        if len(members) == self.size and not apart:
            return self.transport
        alone = PairwiseTransport(GroupLink(self.link, [self.rank]))
        if len(partition) == self.size:
            return alone
        # As in the world's own transport, gathers must not queue behind reductions on a GPU.
        count = 2 if shards and self.device.type == "cuda" else 1
        opened = self._transports.setdefault(tuple(map(tuple, partition)), {})
        if count not in opened:
            # torch wants every rank to make every group, also those that it is not in.
            made = [(ranks, self._new_group(ranks)) for _ in range(count) for ranks in partition if len(ranks) > 1]
            opened[count] = alone
            if groups := [group for ranks, group in made if ranks is members]:
                opened[count] = type(self.transport)(GroupLink(self.link, members, groups[0]), groups[0], groups[-1])
                if self.device.type == "cuda":
                    self._connect(opened[count])
            self.control.barrier(START_UP)  # as in __init__, no rank may still be connecting
        return opened[count]

    def connect_pairs(self, transport: Transport) -> None:
        """Only for those who send between pairs, since NCCL keeps buffers for each pair."""
        if self.device.type == "cuda" and transport.link.size > 1:
            received, sent = torch.zeros(2, transport.link.size * 1024, device=self.device)
            transport.swap_parts(received, sent, "connecting")()
            torch.cuda.synchronize(self.device)

    def _open_transport(self) -> Transport:
        if self.device.type == "cpu" or self.size == 1:
            return PairwiseTransport(self.link)
        self._device_groups = [torch_internals.new_nccl_group(self.link.timeout + _NCCL_GRACE) for _ in range(2)]
        transport = Transport(self.link, *self._device_groups)
        self._connect(transport)
        return transport

    def _new_group(self, ranks: list[int]) -> Any:
        if self.device.type == "cpu":
            return self.link.new_group(ranks)
        group = torch_internals.new_nccl_group(self.link.timeout + _NCCL_GRACE, ranks)
        if self.rank in ranks:
            self._device_groups.append(group)
        return group

    def _connect(self, transport: Transport) -> None:
        """NCCL connects on an operation's first use, which should not happen with another group's kernels in flight."""
        size = transport.link.size
        full = torch.zeros(size, _WARM_UP_ELEMENTS // size, device=self.device)
        transport.all_gather(full.view(-1), full[transport.link.rank], "connecting")()
        torch.cuda.synchronize(self.device)
        transport.reduce_scatter(full.view(-1), None, lambda _: None, "connecting")()
        torch.cuda.synchronize(self.device)
        for addend in (full, full[0, :4]):  # NCCL adds up a small tensor over a tree, which has buffers of its own
            transport.all_reduce(addend, "connecting")
            torch.cuda.synchronize(self.device)

    # The end

    def leave(self, number: int) -> None:
        """While an error is being handled it waits for no other rank, so it is safe in a `finally`."""
        if self.ranks_leave_apart:
            self._left.append(number)
        else:
            self.sequencer.set_needs(number, None)
        self._users -= 1
        error = sys.exc_info()[1]
        if self._users:
            if error:
                self.link.record_error(error)
            return
        atexit.unregister(self._at_exit)
        user_collectives.stop_watching(self.sequencer)
        self._abort(error)
        if self._of_process_group.get(dist.group.WORLD or self) is self:
            del self._of_process_group[dist.group.WORLD]
        while self._device_groups:
            destroy_group(self._device_groups.pop(0))
        self.link.close()
        self._transports.clear()
        del self.transport

    def _at_exit(self) -> None:
        if dist.is_initialized():
            self._abort(getattr(sys, "last_value", None))

    def _abort(self, error: BaseException | None) -> None:
        if error:
            self.link.record_error(error)
        self.link.abort()
        if self._device_groups and (error or self.link.failure):
            # NCCL's orderly shutdown is a collective, which the other ranks will not join.
            torch_internals.abort_nccl_groups(self._device_groups, self.device)
