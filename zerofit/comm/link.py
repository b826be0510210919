"""The gloo connections between ranks, and the finding of who is to blame when one breaks."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from zerofit.comm.bootstrap import reachable_gloo
from zerofit.errors import RankError, summarize
from zerofit.phases import Phases

Transfers = Sequence[tuple[int, Tensor]]
"""Tensors, each with the peer that it goes to or comes from."""
Pending = list[tuple[int | None, Any]]
"""Transfers under way, each with its peer."""

_ROLL_CALL_SECONDS = 2.0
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
        self.timeout = timeout
        self.groups: list[Any] = []
        self.group: Any = self.new_group(None)
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store: Any = dist.PrefixStore(f"zerofit/{attempt}", self.group.get_group_store())
        self.failure: RankError | None = None
        self.phases = Phases()

    def new_group(self, ranks: list[int] | None) -> Any:
        """Call it on every rank. The group's connections end with this link's."""
        if ranks and self.rank not in ranks:
            return dist.new_group(ranks, backend="gloo")
        with reachable_gloo(), _new_threads_do_not_preempt():
            self.groups.append(dist.new_group(ranks, backend="gloo", timeout=self.timeout))
        return self.groups[-1]

    def peers(self) -> list[int]:
        return _following(self.rank, self.size)

    def post(self, sends: Transfers, receives: Transfers, tag: int, activity: str) -> Pending:
        """Start the transfers. Between two ranks, those with one tag arrive in the order of posting."""
        pending: Pending = []
        for peer, tensor in receives:
            with self.blaming(peer, activity):
                pending.append((peer, self.group.recv([tensor], peer, tag)))
        for peer, tensor in sends:
            with self.blaming(peer, activity):
                pending.append((peer, self.group.send([tensor], peer, tag)))
        return pending

    def wait(self, pending: Pending, activity: str) -> None:
        while pending:
            peer, work = pending.pop(0)
            with self.blaming(peer, activity):
                work.wait(self.timeout)

    def wait_for_device(self, is_done: Callable[[], bool], activity: str) -> None:
        """NCCL's kernels wait for a dead rank without a word, so this watches the connection to the next rank. If
        that breaks, this rank aborts, and so the news goes round the ring."""
        neighbour, next_probe = (self.rank + 1) % self.size, time.monotonic() + _PROBE_SECONDS
        broken: RuntimeError | None = None
        while not is_done():
            time.sleep(_POLL_SECONDS)
            if time.monotonic() < next_probe:
                continue
            if broken:  # only now, since the neighbour may have finished a moment before this rank, and left
                self._fail(neighbour, activity, broken)
            next_probe = time.monotonic() + _PROBE_SECONDS
            try:
                self.group.recv([torch.empty(1, device="cpu")], neighbour, _NEVER_SENT)
            except RuntimeError as error:
                broken = error

    @contextlib.contextmanager
    def blaming(self, peer: int | None, activity: str) -> Iterator[None]:
        """Turn the backend's error, which names a socket at best, into one that names a rank and a cause."""
        if self.failure:
            raise self.failure
        try:
            with self.phases.during("communication"):
                yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            self._fail(peer, activity, error)

    def record_error(self, error: BaseException) -> None:
        """Note this rank's error where the others will look if they lose touch with it."""
        if self.size > 1 and not isinstance(error, RankError):
            with contextlib.suppress(RuntimeError):
                self._append({"rank": self.rank, "error": summarize(error)})

    def clear_error(self) -> None:
        """This rank has got over its error."""
        if self.size > 1:
            self._append({"rank": self.rank, "error": None})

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

    def _fail(self, peer: int | None, activity: str, error: RuntimeError) -> NoReturn:
        timed_out = "timed out" in str(error).lower()
        try:
            self._append({"rank": self.rank, "lost": None if timed_out else peer, "timed_out": timed_out})
            self.abort()  # each rank that waits for this one now joins the roll call
            verdict = self._roll_call() or f"The connection failed: {error}"
        except RuntimeError:
            self.abort()
            verdict = "The job's store no longer answers: rank 0, or the launcher on its host, is gone."
        self.failure = RankError(f"Rank {self.rank} could not finish {activity}. {verdict}")
        raise self.failure from error

    def _append(self, entry: dict[str, Any]) -> None:
        self._store.append("log", json.dumps(entry) + "\n")

    def _roll_call(self) -> str | None:
        """Ranks that only suffer from the failure report in. Those that do not are its cause."""
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            time.sleep(0.1)
            log = [json.loads(line) for line in self._store.get("log").splitlines()]
            reports = [entry for entry in log if "lost" in entry]
            absent = set(range(self.size)) - {entry["rank"] for entry in reports}
            if len(absent) <= 1 or time.monotonic() > deadline:
                break
        if not absent:
            return None
        gone = absent & {entry["lost"] for entry in reports}
        errors = {entry["rank"]: entry["error"] for entry in log if "error" in entry}
        culprits = sorted(gone or absent)
        who = f"Rank {', '.join(map(str, culprits[:8]))}" + (" and more" if len(culprits) > 8 else "")
        if raised := [rank for rank in culprits if errors.get(rank)]:
            return f"Rank {raised[0]} stopped after this error: {errors[raised[0]]}"
        if any(entry["timed_out"] for entry in reports) and not gone:
            return (
                f"{who} did not take part within {self.timeout.total_seconds():g} s. All ranks must call the "
                "engine, and a collective of your own must not be in a branch that only some ranks take. "
                "If that rank is only slow, raise communication.timeout_seconds."
            )
        return f"{who} is gone: it was killed (often for lack of memory), it exited, or it destroyed its engine."


class GroupLink:
    """A link among some of another's ranks, which are numbered from 0."""

    def __init__(self, link: Link, members: Sequence[int], group: Any = None) -> None:
        self._link, self._members, self.group = link, members, group
        self.rank, self.size = members.index(link.rank), len(members)
        self.wait, self.blaming = link.wait, link.blaming

    def peers(self) -> list[int]:
        return _following(self.rank, self.size)

    def post(self, sends: Transfers, receives: Transfers, tag: int, activity: str) -> Pending:
        sends = [(self._members[peer], tensor) for peer, tensor in sends]
        receives = [(self._members[peer], tensor) for peer, tensor in receives]
        return self._link.post(sends, receives, tag, activity)
