"""What ranks tell each other in a round of the sequencer."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from zerofit.comm.ordering.schedule import Trace
from zerofit.errors import RankError, ZerofitError, summarize


class Failure(NamedTuple):
    """An exception, as far as it can be sent to another rank."""

    kind: str
    """The name of its class."""
    summary: str
    """That name, and its text."""
    reason: str
    """What to tell a user, inside a message that says what was being done."""

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        if isinstance(error, OSError) and error.strerror:
            reason = f"{error.filename or 'A file'}: {error.strerror}. Check that disk's space and permissions."
        else:
            reason = str(error) if isinstance(error, ZerofitError) else summarize(error)
        return cls(type(error).__name__, summarize(error), reason)


class UserCollective(NamedTuple):
    """One that a rank is about to start, in the user's code."""

    name: str
    ranks: list[int] | None = None
    """Of its group. None is the whole world."""
    sender: int | None = None
    """Only with `ranks`, so that those ranks' intents do not merge, and can be counted."""


class Intent(NamedTuple):
    """What one rank needs next. `state` says which of the other fields are set."""

    state: Literal["busy", "done", "collective", "rendezvous", "failed"]

    entry: int = 0
    """Busy: the operation that it requests, as in a trace."""
    gathers: list[int] | None = None
    """Busy: what to gather now, ahead of need or not. None if it requests a reduction."""
    call: str | None = None
    """Busy: the key of its call, at the first request in it."""

    collective: UserCollective | None = None

    rendezvous: str | None = None
    """The name of the one that it waits at."""
    payload: Any = None

    failure: Failure | None = None
    """Failed: what all ranks are to raise now. At a rendezvous: what they are to raise once all are there."""
    traces: Sequence[tuple[str, Trace]] = ()
    """In any state: those of the calls that it has finished since its last intent."""

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Intent":
        intent = cls(*fields)
        if intent.collective:
            return intent._replace(collective=UserCollective(*intent.collective))
        return intent._replace(failure=Failure(*intent.failure)) if intent.failure else intent


def ready_collectives(intents: Iterable[Intent]) -> list[UserCollective]:
    """Those whose ranks have all arrived, among the world's intents."""
    waiting = [intent.collective for intent in intents]
    arrived = Counter(tuple(each.ranks) for each in waiting if each and each.ranks)
    ready = [each for each in waiting if each and each.ranks and arrived[tuple(each.ranks)] == len(each.ranks)]
    if ready or None in waiting:
        return ready
    # All ranks are at one. If their groups differ even so, they do not block: ranks may start those in any order.
    return [each for each in waiting if each]


def check_none_skipped_a_collective(intents: dict[int, Intent]) -> None:
    """Ranks at a collective that is not ready, and all others at a rendezvous, would wait for each other."""
    ranks = {intent.state: rank for rank, intent in reversed(intents.items())}
    if ranks.keys() == {"collective", "rendezvous"} and (collective := intents[ranks["collective"]].collective):
        raise RankError(
            f"Rank {ranks['collective']} is in your own {collective.name} while rank {ranks['rendezvous']} is in "
            f"{intents[ranks['rendezvous']].rendezvous}. Make each of the two calls on all ranks, in the same order."
        )
