"""The gloo connections between ranks."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.bootstrap import reachable_gloo
from zerofit.comm.roll_call import RollCall, wait_for_all_ranks
from zerofit.errors import RankError, summarize
from zerofit.phases import Phases

Transfers = Sequence[tuple[int, Tensor]]
"""Tensors, each with the peer that it goes to or comes from."""
Pending = list[tuple[int | None, Any]]
"""Transfers under way, each with its peer."""

_PROBE_SECONDS, _POLL_SECONDS = 1.0, 2e-5
_NEVER_SENT = 1 << 20


@contextlib.contextmanager
def _new_threads_do_not_preempt() -> Iterator[None]:
    """gloo's socket thread spins on a lock that a sender holds. If it wakes on the sender's core and pushes it
    aside, it spins for a whole time slice. Threads inherit the scheduling policy that forbids this."""
    changed = False
    with contextlib.suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def destroy_group(group: Any) -> None:
    # The script may have destroyed the default group already, and this one with it.
    with contextlib.suppress(ValueError, AssertionError):
        dist.destroy_process_group(group)


def _following(rank: int, size: int) -> list[int]:
    """The other ranks, starting with the next, so that not all ranks address the same one first."""
    return [(rank + step) % size for step in range(1, size)]


class Link:
    """Owns this process's gloo groups. The transports and the control messages all go through it.

    Every wait has a deadline. After one fails the link is dead, and each later use raises the same error.
    """

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.peers = _following(self.rank, self.size)
        self.timeout = timeout
        self.groups: list[Any] = []
        if self.size > 1 and (world := dist.group.WORLD):
            wait_for_all_ranks(world.get_group_store, str(dist.get_pg_count()), self.rank, self.size, timeout)
        self.group: Any = self.new_group(None)
        self._roll_call = RollCall(dist.PrefixStore("zerofit", self.group.get_group_store()), self.rank, self.size)
        self.failure: RankError | None = None
        self._has_noted_error = False
        self.phases = Phases()
        self.ranks_per_stage: int | None = None
        """While an engine has a pipeline, so that errors can name the stage."""

    def new_group(self, ranks: list[int] | None) -> Any:
        """Call it on every rank. The group's connections end with this link's."""
        if ranks and self.rank not in ranks:
            return dist.new_group(ranks, backend="gloo")
        with reachable_gloo(), _new_threads_do_not_preempt():
            self.groups.append(dist.new_group(ranks, backend="gloo", timeout=self.timeout))
        return self.groups[-1]

    def set_timeout(self, timeout: timedelta) -> None:
        if timeout != self.timeout:
            self.timeout = timeout
            for group in self.groups:
                torch_internals.set_timeout(group, timeout)

    @contextlib.contextmanager
    def waiting_up_to(self, timeout: timedelta) -> Iterator[None]:
        """For the transfers that are waited for inside."""
        usual, self.timeout = self.timeout, timeout
        try:
            yield
        finally:
            self.timeout = usual

    def post(self, sends: Transfers, receives: Transfers, tag: int, activity: str) -> Pending:
        """Start the transfers. Between two ranks, those with one tag arrive in the order of posting."""
        pending: Pending = []
        with self.blaming(None, activity) as blame:
            for blame.peer, tensor in receives:
                pending.append((blame.peer, self.group.recv([tensor], blame.peer, tag)))
            for blame.peer, tensor in sends:
                pending.append((blame.peer, self.group.send([tensor], blame.peer, tag)))
        return pending

    def wait(self, pending: Pending, activity: str) -> None:
        if pending:
            with self.blaming(None, activity) as blame:
                while pending:
                    blame.peer, work = pending.pop(0)
                    work.wait(self.timeout)

    def wait_for_device(self, is_done: Callable[[], bool], activity: str) -> None:
        """NCCL's kernels wait for a dead rank without a word, so this watches the connection to the next rank. If
        that breaks, this rank aborts, and so the news goes round the ring."""
        neighbour, next_probe = (self.rank + 1) % self.size, time.monotonic() + _PROBE_SECONDS
        deadline, broken = time.monotonic() + self.timeout.total_seconds(), None
        while not is_done():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() < next_probe:
                continue
            if broken:  # only now, since the neighbour may have finished a moment before this rank, and left
                self.fail(neighbour, activity, broken)
            if time.monotonic() > deadline:  # a frozen rank keeps its connections
                self.fail(None, activity, RuntimeError("The wait for the device timed out."))
            next_probe = time.monotonic() + _PROBE_SECONDS
            try:
                self.group.recv([torch.empty(1, device="cpu")], neighbour, _NEVER_SENT)
            except RuntimeError as error:
                broken = error

    def blaming(self, peer: int | None, activity: str) -> "_Blame":
        """Turn the backend's error, which names a socket at best, into one that names a rank and a cause."""
        if self.failure:
            raise self.failure
        return _Blame(self, peer, activity)

    def record_error(self, error: BaseException) -> None:
        """Note this rank's error where the others will look if they lose touch with it."""
        if self.size > 1 and not self.failure and not isinstance(error, RankError):
            self._roll_call.note_error(error)
            self._has_noted_error = True

    def clear_error(self) -> None:
        """This rank has got over its error."""
        if self._has_noted_error and not self.failure:
            self._roll_call.note_error(None)
            self._has_noted_error = False

    def abort_after(self, error: BaseException, what_happened: str) -> None:
        """This rank can no longer keep in step with the others."""
        self.record_error(error)
        self.abort()
        self.failure = RankError(f"Rank {self.rank} {what_happened}. {summarize(error)}")

    def abort(self) -> None:
        """Close all connections, so that no peer goes on waiting for this rank."""
        # gloo's abort() does nothing, but a receive that times out closes every socket of its group.
        for group in self.groups:
            for peer in (peer for peer in range(group.size()) if peer != group.rank()):
                with contextlib.suppress(RuntimeError):
                    group.recv([torch.empty(1, device="cpu")], peer, _NEVER_SENT).wait(timedelta(milliseconds=1))

    def close(self) -> None:
        while self.groups:
            destroy_group(self.groups.pop())
        self.group = None

    def fail(self, peer: int | None, activity: str, error: RuntimeError) -> NoReturn:
        timed_out = "timed out" in str(error).lower()
        self._roll_call.report_in(None if timed_out else peer, timed_out=timed_out)
        self.abort()  # each rank that waits for this one now joins the roll call
        verdict = self._roll_call.verdict(self.timeout, self.ranks_per_stage) or f"The connection failed: {error}"
        self.failure = RankError(f"Rank {self.rank} could not finish {activity}. {verdict}")
        raise self.failure from error


class _Blame:
    """A class and not a generator, since a step enters hundreds."""

    def __init__(self, link: Link, peer: int | None, activity: str) -> None:
        self._link, self.peer, self._activity = link, peer, activity
        self._phase = link.phases.during("communication") if link.phases.is_watched("communication") else None

    def __enter__(self) -> "_Blame":
        if self._phase:
            self._phase.__enter__()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._phase:
            self._phase.__exit__(kind, error, traceback)
        if isinstance(error, RuntimeError) and not isinstance(error, torch.OutOfMemoryError):
            self._link.fail(self.peer, self._activity, error)


class GroupLink:
    """A link among some of another's ranks, which are numbered from 0."""

    def __init__(self, link: Link, members: Sequence[int], group: Any = None) -> None:
        self._link, self._members, self.group = link, members, group
        self.rank, self.size = members.index(link.rank), len(members)
        self.peers = _following(self.rank, self.size)
        self.wait, self.blaming = link.wait, link.blaming

    def post(self, sends: Transfers, receives: Transfers, tag: int, activity: str) -> Pending:
        sends = [(self._members[peer], tensor) for peer, tensor in sends]
        receives = [(self._members[peer], tensor) for peer, tensor in receives]
        return self._link.post(sends, receives, tag, activity)
