"""How an error in one rank's part of a save, a load or an export reads on all ranks."""

from zerofit.checkpoint.format.manifest import Damaged
from zerofit.comm.ordering.control import FirstFailure, Wording
from zerofit.errors import CheckpointError


def checkpoint_error(outcome: str) -> Wording:
    """`outcome` is a sentence that says what became of the call."""

    def wording(first: FirstFailure, _own: Exception | None) -> Exception:
        who = "" if first.is_everywhere else f"On rank {first.rank}: "
        kind = Damaged if first.failure.kind == Damaged.__name__ else CheckpointError
        return kind(f"{outcome} {who}{first.failure.reason}")

    return wording
