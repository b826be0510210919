"""Runs a job on this host to its end, and says why if it failed."""

import contextlib
import dataclasses
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zerofit.launcher.output import Output
from zerofit.launcher.protocol import HostJob, MessageReader, encode

# After a failure the other ranks get this long to stop by themselves, and as long again after SIGTERM.
_GRACE_SECONDS = 3.0
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@dataclass(frozen=True)
class Outcome:
    code: int
    explanation: str = ""


def _last_error(tail: bytes) -> str:
    """The last traceback's final lines, which hold the exception."""
    _, found, traceback = tail.decode(errors="replace").rpartition("Traceback (most recent call last):")
    lines = [line.split("]: ", 1)[-1] if line.startswith("[rank") else line for line in traceback.splitlines()]
    return next((line for line in lines if line[:1].strip()), "") if found else ""


def _explain(failures: dict[int, int], output: Output) -> Outcome:
    errors = {rank: _last_error(output.error_tails[rank]) for rank in failures}
    # The first to exit may only be reporting that another has gone.
    rank = min(failures, key=lambda rank: "RankError" in errors[rank] or "gloo" in errors[rank])
    code = failures[rank]
    if code > 0:
        return Outcome(code, f"Rank {rank} exited with code {code}. {errors[rank]}".strip())
    why = " The likely cause is that the host ran out of memory." if -code == signal.SIGKILL else ""
    return Outcome(128 - code, f"Rank {rank} was ended by signal {-code} ({signal.strsignal(-code)}).{why}")


class _Run:
    def __init__(self, agent: subprocess.Popen[bytes], ranks: int, output: Output) -> None:
        self._agent, self._running, self._output = agent, ranks, output
        self._failures: dict[int, int] = {}
        self._terminate_at: float | None = None
        self._kill_at: float | None = None
        self._problem = "The agent that supervises the workers ended unexpectedly."
        self._interrupted = False

    def order(self, message: dict[str, Any]) -> None:
        assert self._agent.stdin
        with contextlib.suppress(BrokenPipeError):
            self._agent.stdin.write(encode(message))

    def pass_on(self, number: int, _frame: Any) -> None:
        again = number == signal.SIGINT and self._interrupted
        self.order({"signal": signal.SIGKILL if again else number})
        if number == signal.SIGINT:
            self._interrupted = True
            self._terminate_at = self._terminate_at or time.monotonic() + _GRACE_SECONDS

    def follow(self) -> Outcome:
        assert self._agent.stdout
        events = MessageReader(self._agent.stdout.fileno())
        while self._running:
            if select.select([events.descriptor], [], [], 0.1)[0]:
                if (messages := events.read()) is None:
                    return Outcome(1, self._problem)
                for message in messages:
                    self._take(message)
            self._escalate()
        if self._interrupted:
            return Outcome(128 + signal.SIGINT, "Interrupted.")
        return _explain(self._failures, self._output) if self._failures else Outcome(0)

    def _take(self, message: dict[str, Any]) -> None:
        if "output" in message:
            self._output.write(message["rank"], message["stream"], message["output"].encode("latin-1"))
        elif "error" in message:
            self._problem = message["error"]
        else:
            self._running -= 1
            self._output.finish(message["rank"])
            if message["exit"] and self._kill_at is None:  # later deaths are this launcher's doing
                self._failures[message["rank"]] = message["exit"]
                self._terminate_at = self._terminate_at or time.monotonic() + _GRACE_SECONDS

    def _escalate(self) -> None:
        now = time.monotonic()
        if self._kill_at is not None:
            if now > self._kill_at:
                self.order({"signal": signal.SIGKILL})
        elif self._terminate_at is not None and now > self._terminate_at:
            self._kill_at = now + _GRACE_SECONDS
            self.order({"signal": signal.SIGTERM})


@contextlib.contextmanager
def _handling_signals(run: _Run) -> Iterator[None]:
    before = {number: signal.signal(number, run.pass_on) for number in _PASSED_ON}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def launch(command: list[str], workers: int, *, master_port: int = 0) -> Outcome:
    interactive = sys.stdout.isatty() and sys.stderr.isatty()
    output = Output(workers, interactive=interactive)
    columns = max(shutil.get_terminal_size().columns - len(output.prefix(0)), 20) if interactive else 0
    job = HostJob(command, workers, {}, master_port, columns)
    # In a session of its own, so that Ctrl-C reaches the workers once, through this process.
    agent = [sys.executable, "-m", "zerofit.launcher.agent"]
    with subprocess.Popen(
        agent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, start_new_session=True
    ) as process:
        run = _Run(process, workers, output)
        run.order(dataclasses.asdict(job))
        with _handling_signals(run):
            return run.follow()
