"""Gives all ranks one order of collectives, whatever path each takes through the model.

A rank never starts a collective because it wants one. It *requests* it, and the collective starts on every rank
in one of two ways:

- In a **round**, ranks exchange their intents and all serve the union. A rank with nothing to contribute to a
  reduction adds zeros; one that does not need a gather drops the result.
- By a **script**: if all ranks begin a call that they have made before, they replay its order without talking.
  A rank that leaves the script first serves the rest of it, and then goes on in rounds.

A rank serves its peers only while it is in here. So it stays in a **call** until no rank needs anything, and in a
**meeting**, such as the optimizer step, until all have arrived.
"""

import itertools
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from zerofit.comm.link import Link
from zerofit.comm.ordering import exchange
from zerofit.comm.ordering.schedule import Scripts, Step, write_script
from zerofit.errors import RankError, ZerofitError, summarize

_ANNOUNCED = "announced_to_ranks"


class Operation(Protocol):
    activity: str
    """What an error says that the rank was doing."""
    lead: int | None
    """For a gather, how many further gathers to start along with it; for a reduction, None."""

    def issue(self, wanted: bool) -> None:
        """Start the collective. `wanted` is whether this rank is waiting for it."""

    def is_due(self) -> bool:
        """Whether this rank still needs it to be issued."""

    def settle(self) -> None:
        """Finish whatever was issued."""


class CallKey(NamedTuple):
    """Calls of one kind follow about the same order. Those with the same detail follow exactly the same."""

    kind: str
    detail: str


class Intent(NamedTuple):
    state: str  # "busy", "done", "meeting" or "failed"
    subject: Any = None  # busy: the entry; meeting: its name; failed: the error
    key: str | None = None  # at the first request of a call
    gathers: list[int] | None = None  # busy: what to gather now, ahead of need or not
    payload: Any = None


class Sequencer:
    def __init__(self, link: Link) -> None:
        self._link = link
        self.exchanges_intents = False
        self.can_announce = True
        self._operations: weakref.WeakValueDictionary[int, Operation] = weakref.WeakValueDictionary()
        self._registered = 0
        self._scripts = Scripts()
        self._script: deque[Step] = deque()
        self._depth = 0
        self._key: CallKey | None = None
        self._entries: list[int] = []
        self._lessons: dict[str, list[int]] = {}
        self._successors: dict[str, dict[int, int]] = {}
        self._wanted: int | None = None
        self._at_end: dict[Callable[[], None], None] = {}
        self.path = 0
        """A checksum of the blocks that ran since the last backward, which foretells the order of the next."""

    def register(self, operation: Operation) -> int:
        """All ranks must register the same operations in the same order."""
        self._registered += 1
        self._operations[self._registered] = operation
        return self._registered

    def forget_scripts(self) -> None:
        self._scripts.forget()
        self._lessons.clear()
        self._successors.clear()

    def note_path(self, block: str) -> None:
        self.path = zlib.crc32(block.encode(), self.path)

    @property
    def in_call(self) -> bool:
        return self._depth > 0

    def at_end(self, callback: Callable[[], None]) -> None:
        """Run the callback once, when the outermost call or the meeting ends."""
        self._at_end[callback] = None

    @contextmanager
    def call(self, key: CallKey | None) -> Iterator[None]:
        """Calls nest. One without a key, like `generate`, lets each call inside it have a script of its own."""
        scripted = key is not None and self._key is None
        if scripted:
            self._run_out()
            self._key, self._entries = key, []
        self._depth += 1
        try:
            yield
            if scripted:
                self._remember()
            if self._depth == 1:
                while any(intent.state == "busy" for intent in self._round(Intent("done")).values()):
                    pass
        except Exception as error:
            if self._depth == 1:
                self.announce(error)
            raise
        finally:
            self._depth -= 1
            if scripted:
                self._key = None
            if not self._depth:
                self._settle()

    def request(self, number: int, needed: bool = True) -> None:
        """Return once the operation has been issued. Only for use inside a call, or just before a meeting."""
        operation, entry = self._operations[number], number if needed else ~number
        key = str(self._key) if self._key and not self._entries else None
        if self._key:
            self._entries.append(entry)
        self._wanted = number if needed else None
        try:
            while True:
                if not self._follow_script(entry):
                    self._round(Intent("busy", entry, key, self._gathers_for(entry)), operation.activity)
                    key = None
                    if self._script:
                        continue
                if not (needed and operation.is_due()):
                    return
        finally:
            self._wanted = None

    def meet(self, name: str, payload: Any = None) -> dict[int, Any]:
        """Wait, serving, until every rank is here. Gives the distinct payloads, by their lowest sender."""
        try:
            while True:
                intents = self._round(Intent("meeting", name, payload=payload), name)
                if all(intent.state == "meeting" for intent in intents.values()):
                    break
        finally:
            if not self._depth:
                self._settle()
        for rank, intent in intents.items():
            if intent.subject != intents[0].subject:
                raise RankError(
                    f"Rank 0 is in {intents[0].subject} while rank {rank} is in {intent.subject}. "
                    "All ranks must make these calls, in the same order."
                )
        return {rank: intent.payload for rank, intent in intents.items()}

    def announce(self, error: Exception) -> None:
        """Make every other rank raise too. They stay in step, so all can catch the error and go on."""
        self._link.leave_word(error)
        if isinstance(error, RankError) or self._link.failure or not self.exchanges_intents:
            return
        if not self.can_announce:
            return self._link.abandon(error, "failed, which under tensor parallelism ends the engine")
        if vars(error).get(_ANNOUNCED):
            return
        vars(error)[_ANNOUNCED] = True
        try:
            self._round(Intent("failed", summarize(error)))
        except RankError:
            return  # this rank's own error says more

    def _follow_script(self, entry: int) -> bool:
        if not any(step.entry == entry for step in self._script):
            return False
        while True:
            step = self._script.popleft()
            self._issue(step.issues)
            if step.entry == entry:
                return True

    def _run_out(self) -> None:
        while self._script:
            self._issue(self._script.popleft().issues)

    def _operation(self, number: int) -> Operation:
        if operation := self._operations.get(number):
            return operation
        raise ZerofitError("Another rank uses an engine that this rank has dropped. Destroy it on all ranks.")

    def _issue(self, numbers: Any) -> None:
        for number in numbers:
            operation = self._operation(number)
            self.at_end(operation.settle)
            try:
                operation.issue(number == self._wanted)
            except Exception as error:
                if self._link.size > 1 and not self._link.failure:  # the others have started it, and cannot go back
                    self._link.abandon(error, f"could not start {operation.activity}")
                raise

    def _gathers_for(self, entry: int) -> list[int] | None:
        """None for a reduction. Without a script, the last call of this kind is the guess at what comes next."""
        number = max(entry, ~entry)
        operation = self._operations[number]
        if operation.lead is None:
            return None
        guess = self._successors.get(self._key.kind, {}).get(number) if self._key and operation.lead else None
        return ([number] if entry >= 0 and operation.is_due() else []) + ([guess] if guess else [])

    def _remember(self) -> None:
        if self._key and self._entries:
            self._lessons[str(self._key)] = self._entries
            numbers = [max(entry, ~entry) for entry in self._entries]
            gathers = [number for number in numbers if self._operations[number].lead is not None]
            self._successors[self._key.kind] = dict(itertools.pairwise(gathers))

    def _round(self, mine: Intent, activity: str = "the engine call") -> dict[int, Intent]:
        self._run_out()
        message, self._lessons = [mine, list(self._lessons.items())], {}
        talks = self.exchanges_intents or mine.state == "meeting"
        replies: dict[int, Any] = exchange.all_gather(self._link, message, activity) if talks else {0: message}
        self._scripts.learn([lesson for _, lessons in replies.values() for lesson in lessons])
        intents = {rank: Intent(*fields) for rank, (fields, _) in replies.items()}
        for rank, intent in intents.items():
            if intent.state == "failed":
                raise RankError(f"Rank {rank} failed with {intent.subject}")
        if busy := [intent for intent in intents.values() if intent.state == "busy"]:
            self._serve(busy)
        return intents

    def _serve(self, busy: list[Intent]) -> None:
        known = self._scripts.entries(busy[0].key)
        if all(intent.key == busy[0].key and intent.subject in known for intent in busy):
            self._script = deque(write_script(known, lambda number: self._operation(number).lead))
        elif gathers := [intent.gathers for intent in busy if intent.gathers is not None]:
            self._issue(dict.fromkeys(number for numbers in gathers for number in numbers))
        else:
            # Reductions wait until every rank is at one, and the last unit goes first. So a rank that skipped a
            # block waits for the others, and which gradients are summed together never depends on timing.
            self._issue([max(intent.subject for intent in busy)])

    def _settle(self) -> None:
        callbacks, self._at_end = self._at_end, {}
        if not self._link.failure:
            for callback in callbacks:
                callback()
