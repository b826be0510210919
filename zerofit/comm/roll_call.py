"""Finds out, through the job's store, which rank the others have been waiting for.

The store may be frozen along with the rank that hosts it, and its client would then wait for ever.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeout
from datetime import timedelta
from typing import Any, TypeVar

from zerofit.errors import RankError, summarize

T = TypeVar("T")

_ROLL_CALL_SECONDS, _STORE_SECONDS = 2.0, 3.0
_NO_STORE = "The job's store does not answer: rank 0, or the launcher on its host, is frozen or gone."
_ONLY_SLOW = "If that rank is only slow, raise communication.timeout_seconds."


class _NoStore(Exception):
    pass


def _ask_store(function: Callable[[], T], seconds: float = 0) -> T:
    """On a thread that is left behind if the store takes much longer than these seconds."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(function())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="zerofit store", daemon=True).start()
    try:
        return answer.result(seconds + _STORE_SECONDS)
    except (FutureTimeout, RuntimeError) as error:
        raise _NoStore from error


def name_ranks(ranks: list[int], per_stage: int | None = None) -> str:
    names = [f"{rank} (pipeline stage {rank // per_stage})" if per_stage else str(rank) for rank in ranks[:8]]
    return f"Rank {', '.join(names)}" + (" and more" if len(ranks) > 8 else "")


def wait_for_all_ranks(open_store: Callable[[], T], name: str, rank: int, size: int, timeout: timedelta) -> T:
    """Before ranks connect, since the backends do not say which one they lack. Gives the store."""
    keys = [f"zerofit/arrived/{name}/{each}" for each in range(size)]

    def find_absent(store: Any) -> list[int]:
        store.set(keys[rank], "")
        with contextlib.suppress(RuntimeError):
            store.wait(keys, timeout)
            return []
        return [each for each, key in enumerate(keys) if not store.check([key])]

    try:
        store = _ask_store(open_store, timeout.total_seconds())
        absent = _ask_store(lambda: find_absent(store), timeout.total_seconds())
    except _NoStore as error:
        cause = f" {summarize(error.__cause__)}" if isinstance(error.__cause__, RuntimeError) else ""
        raise RankError(f"Rank {rank} could not join the other ranks. {_NO_STORE}{cause}") from error.__cause__
    if absent:
        raise RankError(
            f"{name_ranks(absent)} did not reach zerofit.initialize() within {timeout.total_seconds():g} s of "
            f"rank {rank}. All ranks must call it. {_ONLY_SLOW}"
        )
    return store


class RollCall:
    """Ranks that only suffer from a failure report in. Those that do not are its cause."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        if rank == 0:
            # A store can outlive a restart, and torchrun's count of those differs between hosts.
            store.set("log", "")

    def note_error(self, error: BaseException | None) -> None:
        """None if this rank has got over its error."""
        self._append({"error": summarize(error) if error else None})

    def report_in(self, lost: int | None, *, timed_out: bool) -> None:
        self._append({"lost": lost, "timed_out": timed_out})

    def _append(self, entry: dict[str, Any]) -> None:
        with contextlib.suppress(RuntimeError):  # this waits for no answer
            self._store.append("log", json.dumps({"rank": self._rank, **entry}) + "\n")

    def verdict(self, timeout: timedelta, per_stage: int | None = None) -> str | None:
        """None if all ranks have reported in."""
        try:
            log, absent = _ask_store(self._wait_for_reports, _ROLL_CALL_SECONDS)
        except _NoStore:
            return _NO_STORE
        if not absent:
            return None
        gone = absent & {entry.get("lost") for entry in log}
        errors = {entry["rank"]: entry["error"] for entry in log if "error" in entry}
        culprits = sorted(gone or absent)
        who = name_ranks(culprits, per_stage)
        if raised := [rank for rank in culprits if errors.get(rank)]:
            return f"{name_ranks(raised[:1], per_stage)} stopped after this error: {errors[raised[0]]}"
        if any(entry.get("timed_out") for entry in log) and not gone:
            return (
                f"{who} did not take part within {timeout.total_seconds():g} s. All ranks must call the "
                f"engine, and a collective of your own must not be in a branch that only some ranks take. {_ONLY_SLOW}"
            )
        return f"{who} is gone: it was killed (often for lack of memory), it exited, or it destroyed its engine."

    def _wait_for_reports(self) -> tuple[list[dict[str, Any]], set[int]]:
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while True:
            time.sleep(0.1)
            log = [json.loads(line) for line in self._store.get("log").splitlines()]
            absent = set(range(self._size)) - {entry["rank"] for entry in log if "lost" in entry}
            if len(absent) <= 1 or time.monotonic() > deadline:
                return log, absent
