"""Gives the ranks of a group one order of collectives, whatever path each takes through the model."""

import itertools
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from zerofit.comm.link import GroupLink, Link
from zerofit.comm.ordering import exchange, signals
from zerofit.comm.ordering.autograd_pass import AutogradPass
from zerofit.comm.ordering.intents import (
    Failure,
    Intent,
    UserCollective,
    check_none_skipped_a_collective,
    ready_collectives,
)
from zerofit.comm.ordering.schedule import PAUSE, Schedule, Trace, Traces, make_schedule, number_of
from zerofit.comm.ordering.threads import Threads
from zerofit.errors import RankError, ZerofitError

_REPORTED, _INTERRUPTED = "reported_to_ranks", "a_rank_has_a_signal"


class Operation(Protocol):
    """A collective that the sequencer starts: one unit's gather, or its reduction."""

    activity: str
    """What an error says that the rank was doing."""
    prefetch_depth: int | None
    """For a gather, how many further gathers to start along with it; for a reduction, None."""

    def issue(self, wanted: bool) -> None:
        """Start the collective. `wanted` is false if this rank only prefetches, or serves another."""

    def is_due(self) -> bool:
        """Whether this rank still needs it to be issued."""

    def finish(self) -> None:
        """Wait for whatever was issued. It is called at the end of the call or the rendezvous."""


class CallKey(NamedTuple):
    """Calls of one kind follow about the same order. Those with the same detail follow exactly the same."""

    kind: str
    detail: str


class Needs(NamedTuple):
    """What one engine needs of the sequencer, for as long as it lives."""

    exchanges_intents: bool
    """False is the user's promise that all ranks take the same path."""
    has_own_collectives: bool = False
    """Whether its passes also run collectives that the sequencer does not order, as tensor parallelism does."""
    group: tuple[int, ...] | None = None
    """The ranks that take part in its operations, once that is known."""


class Sequencer:
    """A rank never starts a gather or a reduction because it wants one. It *requests* it here, and the operation is
    *issued* on every rank of the group, in one of two ways:

    - In a **round**, the ranks exchange their intents, and all serve the union. A rank with nothing to contribute to
      a reduction adds zeros; one that does not need a gather drops the result.
    - By a **schedule**: if all begin a call that they have made before, they replay its order without talking. A rank
      that leaves the schedule first issues the rest of it, and then goes on in rounds.

    What always holds: the ranks of a group issue the same operations in the same order. A rank serves the others only
    while it is in here. So it stays in a **call**, such as a forward pass, until no rank needs anything, and at a
    **rendezvous**, or before a collective of the user's, until all have arrived.

    Each group goes at its own pace. The groups talk to each other only when they have nothing left to issue, so that
    a rendezvous and a failure reach the whole world. While a pipeline runs, a stage stands for the world.

    A process has one, since one engine's loss can flow through another. The unsharder and the reducer make the
    requests, and `Control` makes the rendezvous.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self.threads = Threads()
        self._needs: dict[int, Needs] = {}
        self._members: tuple[int, ...] | None = None
        self._group: Link | GroupLink = link
        self._world: Link | GroupLink = link
        self.stage: range | None = None
        """The ranks of this one's pipeline stage, inside `in_stage`."""
        self._operations: weakref.WeakValueDictionary[int, Operation] = weakref.WeakValueDictionary()
        self._numbers = itertools.count(1)

        self._traces, self._traces_in_stage = Traces(), Traces()
        self._unsent_traces: dict[str, Trace] = {}
        self._next_gather: dict[str, dict[int, int]] = {}
        """For each kind of call, which gather followed which the last time."""
        self.path = 0
        """A checksum of the blocks that ran since the last backward, which foretells the order of the next."""

        self._depth = 0
        self._key: CallKey | None = None
        self._trace: Trace = []
        self._schedule = Schedule()
        self._wanted: int | None = None
        self._at_end: dict[Callable[[], None], None] = {}
        self.autograd_pass = AutogradPass()
        self.before_collective: Callable[[], object] | None = None

    # Engines

    def set_needs(self, engine: int, needs: Needs | None) -> None:
        """Call it on every rank, with None when the engine ends. Engines with different groups share the world's."""
        if needs:
            self._needs[engine] = needs
        else:
            del self._needs[engine]
        groups = {each.group for each in self._needs.values() if each.group}
        members = groups.pop() if len(groups) == 1 else None
        if members and len(members) == self._link.size:
            members = None
        if members != self._members or not needs:
            self.forget_traces()
        self._members = members
        self._group = GroupLink(self._link, members) if members else self._link

    @property
    def _exchanges_intents(self) -> bool:
        return any(needs.exchanges_intents for needs in self._needs.values())

    @property
    def serves_between_passes(self) -> bool:
        """Whether a rank may still be in a pass, or have failed, when the others come to a collective."""
        return any(needs.group for needs in self._needs.values()) and not self._link.failure

    @property
    def has_failed(self) -> bool:
        """Whether the other ranks can no longer be reached."""
        return self._link.failure is not None

    def register(self, operation: Operation) -> int:
        """All ranks must register the same operations in the same order. The caller keeps them alive."""
        number = next(self._numbers)
        self._operations[number] = operation
        return number

    def forget_traces(self) -> None:
        self._traces.clear()
        self._traces_in_stage.clear()
        self._unsent_traces.clear()
        self._next_gather.clear()

    def note_path(self, block: str) -> None:
        self.path = zlib.crc32(block.encode(), self.path)

    def forget_path(self) -> None:
        self.path = 0

    @contextmanager
    def in_stage(self, ranks: range) -> Iterator[None]:
        """For all ranks, each with those of its stage. Inside, the stages make different calls, and never meet."""
        before = self._group, self._world, self._traces
        self.stage, self._world, self._traces = ranks, GroupLink(self._link, ranks), self._traces_in_stage
        if self._group.size >= len(ranks):
            self._group = self._world
        try:
            yield
        finally:
            self.stage, (self._group, self._world, self._traces) = None, before

    # Calls

    @property
    def in_call(self) -> bool:
        return self._depth > 0

    @contextmanager
    def call(self, key: CallKey | None) -> Iterator[None]:
        """Calls nest. One without a key, like `generate`, lets each call inside it have a schedule of its own."""
        with self.threads.in_call():
            with self.threads.lock:
                is_traced = key is not None and self._key is None
                if is_traced:
                    self._issue(self._schedule.take())
                    self._key, self._trace = key, []
                self._depth += 1
            try:
                yield
            except BaseException as error:
                self._leave_call(is_traced, error)
                raise
            self._leave_call(is_traced, None)

    @contextmanager
    def forward_call(self, key: CallKey | None) -> Iterator[None]:
        """One that begins outside any backward pass. Signal handlers wait for its end."""
        self.autograd_pass.end_if_failed()
        with signals.deferred(), self.call(key):
            yield

    def _leave_call(self, is_traced: bool, error: BaseException | None) -> None:
        with signals.deferred(), self.threads.lock:
            try:
                if is_traced and not error:
                    self._keep_trace()
                # A GeneratorExit is the garbage collector's, at a moment that the other ranks do not share.
                if self._depth == 1 and not isinstance(error, GeneratorExit):
                    if error:
                        self.report_failure(error)
                    else:
                        self._serve_until_all_are_done()
            finally:
                self._depth -= 1
                if is_traced:
                    self._key = None
                if not self._depth:
                    self._end()

    def _serve_until_all_are_done(self) -> None:
        while True:
            intents = self._round(Intent("done")).values()
            # Ranks that go on to a collective may need more afterwards.
            if not any(intent.state == "busy" for intent in intents) and not ready_collectives(intents):
                return

    def at_end(self, callback: Callable[[], None]) -> None:
        """Run the callback once, when the outermost call or the rendezvous ends."""
        self._at_end[callback] = None

    def request(self, number: int, needed: bool = True) -> None:
        """Return once the operation has been issued. Only for use inside a call, or just before a rendezvous.

        A gather that is not `needed` only marks the moment to prefetch the next.
        """
        operation = self._operations[number]
        entry = number if needed else ~number
        call = str(self._key) if self._key and not self._trace else None
        if self._key:
            self._trace.append(entry)
        self._wanted = number if needed else None
        try:
            while True:
                if not self._follow_schedule(entry):
                    self._round(Intent("busy", entry, self._gathers_for(entry), call), operation.activity)
                    call = None
                    self._follow_schedule(entry)  # if the ranks have just agreed on one
                # A round may have served only another rank's request.
                if not (needed and operation.is_due()):
                    return
        finally:
            self._wanted = None

    def wait_for_collective(self, collective: UserCollective) -> None:
        """Wait, serving, until all ranks of this collective are about to start it."""
        if not self._exchanges_intents:
            return
        self.autograd_pass.end_if_failed()
        if self.before_collective and not collective.ranks:
            self.before_collective()
        with signals.deferred(), self.threads.lock, self._ending_unless_in_call():
            if self._key and self._trace:
                self._trace.append(PAUSE)
            mine, activity = Intent("collective", collective=collective), f"your own {collective.name}"
            while True:
                intents = self._round(mine, activity).values()
                if all(intent.state != "busy" for intent in intents) and collective in ready_collectives(intents):
                    return

    def rendezvous(
        self, name: str, payload: Any = None, failure: Failure | None = None, *, or_at: str | None = None
    ) -> dict[int, Intent]:
        """Wait, serving, until every rank of the world is here, or at the rendezvous `or_at`, which must name this one
        in turn. Gives the distinct intents, by their lowest sender."""
        self.autograd_pass.end_if_failed()
        mine = Intent("rendezvous", rendezvous=name, payload=payload, failure=failure)
        with self._ending_unless_in_call():
            while True:
                intents = self._round(mine, name)
                if all(intent.state == "rendezvous" for intent in intents.values()):
                    break
        if all(intent.rendezvous in (name, or_at) for intent in intents.values()):
            return intents
        for rank, intent in intents.items():
            if intent.rendezvous != intents[0].rendezvous:
                error = RankError(
                    f"Rank 0 is in {intents[0].rendezvous} while rank {rank} is in {intent.rendezvous}. "
                    "All ranks must make these calls, in the same order."
                )
                vars(error)[_INTERRUPTED] = any(exchange.all_gather(self._world, signals.are_pending(), name).values())
                raise error
        return intents

    def all_propose(self, proposal: Any, activity: str) -> bool:
        """Between calls: whether every rank of the world proposes the same just now. All that do get one answer.

        Unlike a rendezvous it is a single round, so the others may be anywhere else.
        """
        if self.in_call or not self._exchanges_intents:
            return False
        with self.threads.lock, self._ending_unless_in_call():
            intents = self._round(Intent("done", payload=proposal), activity).values()
        return all(intent.state == "done" and intent.payload == proposal for intent in intents)

    def report_failure(self, error: BaseException) -> None:
        """Make every other rank raise in its next round. They stay in step, so all can catch the error and go on."""
        self._link.record_error(error)
        if isinstance(error, RankError) or self._link.failure or not self._exchanges_intents:
            return
        if any(needs.has_own_collectives for needs in self._needs.values()):
            # The others may be waiting in one of those, and would never come to a round.
            self._link.abort_after(error, "failed, which under tensor or sequence parallelism ends the engine")
            return
        if vars(error).get(_REPORTED):  # on its way out, an error passes several handlers
            return
        vars(error)[_REPORTED] = True
        try:
            self._round(Intent("failed", failure=Failure.of(error)))
        except RankError:
            return  # this rank's own error says more

    @contextmanager
    def _ending_unless_in_call(self) -> Iterator[None]:
        try:
            yield
        finally:
            if not self._depth:
                self._end()

    def _end(self) -> None:
        callbacks, self._at_end = self._at_end, {}
        if not self._link.failure:
            for callback in callbacks:
                callback()

    # Rounds

    def _round(self, mine: Intent, activity: str = "the engine call") -> dict[int, Intent]:
        """Gives the group's intents if it was served, and else those of the world."""
        try:
            return self._talk_and_serve(mine, activity)
        except (KeyboardInterrupt, SystemExit) as error:  # from a signal's handler, at any line
            if self._link.size > 1 and not self._link.failure:
                self._link.abort_after(error, "was interrupted while it talked to the others, which ends the engine")
            raise

    def _talk_and_serve(self, mine: Intent, activity: str) -> dict[int, Intent]:
        # The others issue a schedule up to its next pause before they talk again, so this rank must too.
        self._issue(self._schedule.take())
        talks = self._exchanges_intents or mine.state == "rendezvous"
        spans_world = self._group is self._world
        # Only the world's exchange delivers a payload, which can be large.
        payload = mine.payload if spans_world else None
        for_group = mine._replace(traces=list(self._unsent_traces.items()), payload=payload)
        self._unsent_traces = {}
        intents = _exchange(self._group, for_group, activity) if talks else {0: for_group}
        self._traces.add([trace for intent in intents.values() for trace in intent.traces])

        busy = [intent for intent in intents.values() if intent.state == "busy"]
        if busy and not any(intent.state == "failed" for intent in intents.values()):
            self._serve(busy)
            return intents
        if talks and not spans_world:
            intents = _exchange(self._world, mine, activity)
        failures = {rank: each.failure for rank, each in intents.items() if each.state == "failed" and each.failure}
        if ready_collectives(intents.values()) and not failures:
            self._schedule.pass_pause()
            return intents
        self._schedule = Schedule()
        for rank, failure in failures.items():
            raise RankError(f"Rank {rank} failed with {failure.summary}")
        check_none_skipped_a_collective(intents)
        return intents

    def _serve(self, busy: list[Intent]) -> None:
        """Every rank of the group has the same intents, and so decides the same."""
        trace = self._traces.get(busy[0].call)
        gathers = [intent.gathers for intent in busy if intent.gathers is not None]
        if all(intent.call == busy[0].call and intent.entry in trace for intent in busy):
            self._schedule = Schedule(make_schedule(trace, lambda number: self._operation(number).prefetch_depth))
        elif gathers:
            self._issue(dict.fromkeys(itertools.chain(*gathers)))
        else:
            # Reductions wait until every rank is at one, and the last unit goes first. So a rank that skipped a
            # block waits for the others, and which gradients are summed together never depends on timing.
            self._issue([max(intent.entry for intent in busy)])

    def _gathers_for(self, entry: int) -> list[int] | None:
        """None for a reduction. Without a schedule, the last call of this kind is the guess at what comes next."""
        number = number_of(entry)
        operation = self._operations[number]
        if operation.prefetch_depth is None:
            return None
        gathers = [number] if entry >= 0 and operation.is_due() else []
        if self._key and operation.prefetch_depth and (guess := self._next_gather.get(self._key.kind, {}).get(number)):
            gathers.append(guess)
        return gathers

    def _issue(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            operation = self._operation(number)
            self.at_end(operation.finish)
            try:
                operation.issue(number == self._wanted)
            except BaseException as error:
                if self._link.size > 1 and not self._link.failure:  # the others have started it, and cannot go back
                    self._link.abort_after(error, f"could not start {operation.activity}")
                raise

    def _operation(self, number: int) -> Operation:
        if operation := self._operations.get(number):
            return operation
        raise ZerofitError("Another rank uses an engine that this rank has dropped. Destroy it on all ranks.")

    # Schedules

    def _follow_schedule(self, entry: int) -> bool:
        """Issue all up to the entry's slot. False if the schedule has no such slot left."""
        if not self._schedule.has(entry):
            return False
        self._issue(self._schedule.take(entry))
        return True

    def _keep_trace(self) -> None:
        if self._key and self._trace:
            self._unsent_traces[str(self._key)] = self._trace
            numbers = [number_of(entry) for entry in self._trace if entry != PAUSE]
            gathers = [number for number in numbers if self._operations[number].prefetch_depth is not None]
            self._next_gather[self._key.kind] = dict(itertools.pairwise(gathers))


def was_interrupted(error: RankError) -> bool:
    """Whether ranks were at different rendezvous while some had a signal, such as Ctrl-C, yet to handle."""
    return bool(vars(error).get(_INTERRUPTED))


def _exchange(link: Link | GroupLink, mine: Intent, activity: str) -> dict[int, Intent]:
    return {rank: Intent.from_json(fields) for rank, fields in exchange.all_gather(link, mine, activity).items()}
