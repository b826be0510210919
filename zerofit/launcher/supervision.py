"""Follows one attempt at a job to its end, and brings that end about when it is due."""

import math
import signal
import time
from typing import Any

from zerofit.errors import size_text
from zerofit.launcher import verdict
from zerofit.launcher.connection import Connection, poll
from zerofit.launcher.job import Job
from zerofit.launcher.output import Output
from zerofit.launcher.verdict import Failure, Outcome

# After a failure the other ranks get this long to stop by themselves, and as long again after SIGTERM.
_GRACE_SECONDS = 3.0
_INTERRUPT_SECONDS = 10.0
_UNKILLABLE_SECONDS = 15.0


class Supervision:
    def __init__(self, job: Job, ranks: dict[int, Connection], output: Output) -> None:
        self._job, self._running, self._output = job, dict(ranks), output
        self._connections = list(dict.fromkeys(ranks.values()))
        self._failures: list[Failure] = []
        self._lost: Connection | None = None
        self._due = {signal.SIGTERM: math.inf, signal.SIGKILL: math.inf}
        self._gives_up_at, self._is_ending_them = math.inf, False
        self._stalls_at = time.monotonic() + job.stall_seconds
        self._deadline = time.monotonic() + job.deadline_seconds
        self._cut_short: Outcome | None = None
        self.stopped_by: signal.Signals | None = None

    def pass_on(self, number: int, _frame: Any) -> None:
        name = signal.Signals(number)
        if name is signal.SIGINT and self.stopped_by:
            return self._plan(signal.SIGKILL, 0)
        self._order({"signal": name.name})
        if name is not signal.SIGUSR1:
            self.stopped_by = self.stopped_by or name
            self._plan(signal.SIGKILL, self._job.save_seconds if name is signal.SIGTERM else _INTERRUPT_SECONDS)

    def follow(self) -> Outcome:
        while self._running and time.monotonic() < self._gives_up_at:
            for connection, message in poll(self._connections):
                self._take(connection, message)
            for rank in [rank for rank, connection in self._running.items() if connection.problem]:
                self._lost = self._lost or self._running[rank]
                self._end_of(rank, failed=True)
            if not self._failures and not self._lost:
                self._output.release_old_tracebacks()
            self._act_on_deadlines()
        for rank, connection in self._running.items():
            self._output.say(
                f"Rank {rank} on {connection.host.name} outlives SIGKILL. Check that host's drivers and disks."
            )
        return self._outcome()

    def _order(self, message: dict[str, Any]) -> None:
        for connection in self._connections:
            connection.send(message)

    def _plan(self, name: signal.Signals, seconds: float) -> None:
        self._due[name] = min(self._due[name], time.monotonic() + seconds)

    def _take(self, connection: Connection, message: dict[str, Any]) -> None:
        if "output" in message:
            self._output.write(message["rank"], message["stream"], message["output"].encode("latin-1"))
        if message.get("stepped") or "output" in message:
            self._stalls_at = max(self._stalls_at, time.monotonic() + self._job.stall_seconds)
        if "signalled" in message and not self.stopped_by:
            self.pass_on(signal.Signals[message["signalled"]], None)
        if "outgrew" in message:
            who = f"Rank {message['rank']} on {connection.host.name}"
            self._cut(
                Outcome(1, f"{who} was stopped at {size_text(message['outgrew'])}.", "memory", message["outgrew"])
            )
        if "exit" not in message:
            return
        rank, code, was_ended = message["rank"], message["exit"], self._is_ending_them
        if code and (not was_ended or self._output.holds_traceback(rank)):
            tail = self._output.error_tails[rank]
            self._failures.append(Failure(rank, connection.host.name, 1 if was_ended else code, tail, was_ended))
            if "did not take part" in self._failures[-1].error and len(self._failures) == 1:
                self._show_stacks("A rank did not answer the others.")
        self._end_of(rank, failed=bool(code))

    def _cut(self, outcome: Outcome) -> None:
        self._cut_short = self._cut_short or outcome
        self._plan(signal.SIGKILL, 0)

    def _end_of(self, rank: int, *, failed: bool) -> None:
        del self._running[rank]
        self._output.finish(rank, keep_traceback=failed)
        # After SIGTERM, one rank may be done while another is still saving.
        if failed and not self.stopped_by and not self._is_ending_them:
            self._plan(signal.SIGTERM, _GRACE_SECONDS)

    def _show_stacks(self, reason: str) -> None:
        self._output.say(f"{reason} These are the stacks of the ranks that are running:")
        self._order({"stacks": 1})

    def _act_on_deadlines(self) -> None:
        if time.monotonic() > self._deadline and not self._failures:
            self._deadline = math.inf
            self._cut(Outcome(1, f"It was stopped after {self._job.deadline_seconds:.0f} s.", "deadline"))
        now = time.monotonic()
        for name in [name for name, due in self._due.items() if now > due]:
            self._due[name], self._is_ending_them = math.inf, True
            self._order({"signal": name.name})
            if name is signal.SIGKILL:
                self._gives_up_at = min(self._gives_up_at, now + _UNKILLABLE_SECONDS)
            else:
                self._plan(signal.SIGKILL, _GRACE_SECONDS)
        if now > self._stalls_at and not self._is_ending_them:
            self._show_stacks(f"No rank has made a step or printed for {self._job.stall_seconds:g} s.")
            self._stalls_at = now + 2 * self._job.stall_seconds

    def _outcome(self) -> Outcome:
        if self.stopped_by is signal.SIGINT:
            for failure in self._failures[:1]:
                self._output.show_traceback(failure.rank)
            return Outcome(128 + signal.SIGINT, "Interrupted.")
        if self._cut_short and not self.stopped_by:
            return self._cut_short
        stopped = (128 + signal.SIGTERM, -signal.SIGTERM) if self.stopped_by else ()
        failures = [failure for failure in self._failures if failure.code not in stopped]
        found = verdict.causes(failures) if failures else []
        if self._lost and (not found or found[0].is_echo):
            return Outcome(1, f"{self._lost.host.name} {self._lost.problem}", "hosts")
        if found and not (self.stopped_by and found[0].is_echo):
            self._output.show_traceback(found[0].rank)
            return verdict.outcome_of(found)
        if self.stopped_by and (self._failures or self._is_ending_them):
            late = f" Some ranks were killed after {self._job.save_seconds:g} s; --save-timeout sets that."
            return Outcome(128 + signal.SIGTERM, "Stopped by SIGTERM." + late * self._is_ending_them)
        return Outcome(0)
