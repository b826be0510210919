"""Small messages between all ranks, and making one rank's error that of all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from zerofit.comm.ordering.intents import Failure, Intent
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.errors import RankError, ZerofitError

Message = TypeVar("Message")


class FirstFailure(NamedTuple):
    """That of the lowest rank that failed before a rendezvous."""

    rank: int
    failure: Failure
    is_everywhere: bool
    """Whether all ranks failed alike."""


Wording = Callable[[FirstFailure, Exception | None], Exception]
"""Gives the error to raise. Its second argument is this rank's own, if it had one."""


class Host(NamedTuple):
    """A rendezvous at which ranks help others with what those need before they can come."""

    name: str
    guests: str
    """The name of the rendezvous at which those ask."""
    serve: Callable[[dict[int, Any]], object]


def received_like(sent: Message, received: Any) -> Message:
    """JSON turns a named tuple into a list. This gives another rank's message its field names back."""
    return type(sent)(*received) if hasattr(sent, "_fields") else received


class Control:
    """How the code outside a pass talks to the other ranks. Each method is for all ranks of the world to call.

    Each is a rendezvous, so a rank that comes early goes on serving the gathers and reductions of the others, and
    ranks that come to different ones get an error and not a hang. Afterwards any collective is safe to start.
    """

    def __init__(self, sequencer: Sequencer, engine: int = 1) -> None:
        self._sequencer = sequencer
        self._suffix = "" if engine == 1 else f" of engine {engine}"
        self._host: Host | None = None

    def all_gather(self, name: str, message: Message) -> dict[int, Message]:
        """The distinct messages, each under the lowest rank that sent it. They travel as JSON."""
        if self._host and self._host.name == name:
            return self._all_gather_hosting(self._host, message)
        intents = self._sequencer.rendezvous(name + self._suffix, message)
        return {rank: received_like(message, intent.payload) for rank, intent in intents.items()}

    @contextmanager
    def hosting(self, host: Host) -> Iterator[None]:
        """Inside, a rank that waits at the host's rendezvous serves the ranks that are still at the guests'."""
        self._host = host
        try:
            yield
        finally:
            self._host = None

    def as_guest(self, host: Host, message: Message) -> dict[int, Message | None]:
        """For any of the ranks, while the others wait at the host's rendezvous. Those count as having sent None."""
        intents = self._sequencer.rendezvous(host.guests + self._suffix, message, or_at=host.name + self._suffix)
        return self._of_guests(host, intents)

    def _all_gather_hosting(self, host: Host, message: Message) -> dict[int, Message]:
        while True:
            intents = self._sequencer.rendezvous(host.name + self._suffix, message, or_at=host.guests + self._suffix)
            if all(intent.rendezvous == host.name + self._suffix for intent in intents.values()):
                return {rank: received_like(message, intent.payload) for rank, intent in intents.items()}
            host.serve(self._of_guests(host, intents))

    def _of_guests(self, host: Host, intents: dict[int, Intent]) -> dict[int, Any]:
        name = host.guests + self._suffix
        return {rank: intent.payload if intent.rendezvous == name else None for rank, intent in intents.items()}

    def all_true(self, name: str, condition: bool) -> bool:
        return all(self.all_gather(name, condition).values())

    def barrier(self, name: str) -> None:
        self.all_gather(name, None)

    @contextmanager
    def raising_on_all_ranks(self, name: str, wording: Wording) -> Iterator[None]:
        """If the body raises on any rank, all raise at its end, and all can go on from there."""
        own = None
        try:
            yield
        except RankError:  # the others know already, or cannot be reached
            raise
        except Exception as error:
            own = error
        intents = self._sequencer.rendezvous(name + self._suffix, failure=Failure.of(own) if own else None)
        for rank, intent in intents.items():
            if intent.failure:
                worded = wording(FirstFailure(rank, intent.failure, is_everywhere=len(intents) == 1), own)
                if worded is own:
                    raise worded
                raise worded from (None if isinstance(own, ZerofitError) else own)

    @contextmanager
    def before_user_collectives(self, serve: Callable[[], object]) -> Iterator[None]:
        """For code that calls the user's, while ranks may need each other in rendezvous of its own."""
        self._sequencer.before_collective = serve
        try:
            yield
        finally:
            self._sequencer.before_collective = None

    def report_failure(self, error: BaseException) -> None:
        """On the failing rank alone, for a body that itself waits for other ranks: they raise wherever they wait."""
        self._sequencer.report_failure(error)
