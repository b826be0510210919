"""Which of a job's failures was the cause, and which only followed from it."""

import re
import signal
from dataclasses import dataclass, replace
from typing import Literal

_TRACEBACK = "Traceback (most recent call last):"
_ECHO = re.compile(r"RankError|Dist(Network|Store)Error|gloo.*(Connection (closed|reset)|Broken pipe)")
_NCCLS_ECHO = b"remote process exited"


@dataclass(frozen=True)
class Outcome:
    code: int
    explanation: str = ""
    cause: Literal["signal", "deadline", "memory", "hosts"] | None = None
    """If it was not the workers' own doing."""
    memory: int = 0
    """What the worker that was killed for its memory had."""


@dataclass(frozen=True)
class Failure:
    rank: int
    host: str
    code: int
    error_output: bytes
    was_ended: bool = False
    """By the launcher, after it had raised."""
    stage: str = ""
    """In a pipeline, as the other ranks have named it."""

    @property
    def error(self) -> str:
        """The line of the last traceback that holds the exception."""
        _, found, traceback = self.error_output.decode(errors="replace").rpartition(_TRACEBACK)
        lines = (re.sub(r"^\[rank\d+\]: ?", "", line) for line in traceback.splitlines())
        return next((line for line in lines if line[:1].strip()), "") if found else ""

    @property
    def is_echo(self) -> bool:
        return bool(_ECHO.search(self.error)) or _NCCLS_ECHO in self.error_output[-4096:]

    def __str__(self) -> str:
        who = f"Rank {self.rank}{self.stage} on {self.host}"
        if self.was_ended:
            return f"{who} raised, and was ended before it had exited. {self.error}"
        if self.code > 0:
            return f"{who} exited with code {self.code}. {self.error}".strip()
        why = " The likely cause is that the host ran out of memory." if -self.code == signal.SIGKILL else ""
        return f"{who} was ended by signal {-self.code} ({signal.strsignal(-self.code)}).{why}"


def causes(failures: list[Failure]) -> list[Failure]:
    """The first real one, then any with other errors. The first to exit may only be reporting that another has gone."""
    real = [failure for failure in failures if not failure.is_echo]
    first, *others = real or failures[:1]
    distinct = {failure.error: failure for failure in reversed(others) if failure.error not in ("", first.error)}
    return [_with_stage(each, failures) for each in (first, *reversed(distinct.values()))][:4]


def _with_stage(failure: Failure, failures: list[Failure]) -> Failure:
    named = re.search(rf"\b{failure.rank}( \(pipeline stage \d+\))", "\n".join(each.error for each in failures))
    return replace(failure, stage=named[1]) if named else failure


def outcome_of(found: list[Failure]) -> Outcome:
    code = found[0].code
    return Outcome(code if code > 0 else 128 - code, "\nAlso: ".join(map(str, found)))
