"""Does a rank's part of a save or a load, so that an error on one rank is raised on all."""

from collections.abc import Callable
from typing import Any, TypeVar

from zerofit.checkpoint.format.manifest import Damaged
from zerofit.errors import CheckpointError, RankError, ZerofitError, summarize

Meet = Callable[[Any], dict[int, Any]]
"""Waits for all ranks, and gives their distinct messages, each under its lowest sender."""
T = TypeVar("T")


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename or 'A file'}: {error.strerror}. Check that disk's space and permissions."
    return str(error) if isinstance(error, ZerofitError) else summarize(error)


class Together:
    def __init__(self, meet: Meet, failure: str) -> None:
        """`failure` begins each error."""
        self._meet, self.failure = meet, failure

    def run(self, action: Callable[[], T]) -> T:
        return self._attempt(action, lambda _: None)[0]

    def gather(self, action: Callable[[], Any]) -> dict[int, Any]:
        """The distinct results, which must be JSON, each under the lowest rank that had it."""
        return self._attempt(action, lambda result: result)[1]

    def _attempt(self, action: Callable[[], T], message_of: Callable[[T], Any]) -> tuple[T, dict[int, Any]]:
        cause = None
        try:
            result = action()
            message = [message_of(result), None, False]
        except RankError:
            raise
        except Exception as error:
            cause, message = error, [None, _explain(error), isinstance(error, Damaged)]
        replies = self._meet(message)
        for rank, (_, problem, damaged) in replies.items():
            if problem:
                who = f"On rank {rank}: " if len(replies) > 1 else ""
                shown = None if isinstance(cause, ZerofitError) else cause
                raise (Damaged if damaged else CheckpointError)(f"{self.failure} {who}{problem}") from shown
        return result, {rank: theirs for rank, (theirs, _, _) in replies.items()}
