"""What ranks tell each other in a round of the sequencer."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from zerofit.comm.ordering.schedule import Trace
from zerofit.errors import ZerofitError, summarize


class Failure(NamedTuple):
    """An exception, as far as it can be sent to another rank."""

    kind: str
    """The name of its class."""
    summary: str
    """That name, and its text."""
    reason: str
    """What to tell a user, inside a message that says what was being done."""

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        if isinstance(error, OSError) and error.strerror:
            reason = f"{error.filename or 'A file'}: {error.strerror}. Check that disk's space and permissions."
        else:
            reason = str(error) if isinstance(error, ZerofitError) else summarize(error)
        return cls(type(error).__name__, summarize(error), reason)


class Intent(NamedTuple):
    """What one rank needs next. `state` says which of the other fields are set."""

    state: Literal["busy", "done", "rendezvous", "failed"]

    entry: int = 0
    """Busy: the operation that it requests, as in a trace."""
    gathers: list[int] | None = None
    """Busy: what to gather now, ahead of need or not. None if it requests a reduction."""
    call: str | None = None
    """Busy: the key of its call, at the first request in it."""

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
        return intent._replace(failure=Failure(*intent.failure)) if intent.failure else intent
