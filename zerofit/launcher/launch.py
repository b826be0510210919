"""Runs a job: connect, check, start, supervise, and after a failure start again."""

import contextlib
import dataclasses
import itertools
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zerofit.errors import ZerofitError
from zerofit.launcher import checks
from zerofit.launcher.connection import Connection, ask, connected
from zerofit.launcher.job import Job
from zerofit.launcher.output import Output, Sink
from zerofit.launcher.protocol import Facts
from zerofit.launcher.supervision import Supervision
from zerofit.launcher.verdict import Outcome

_RETRY_SECONDS = 10


class _Stopped(BaseException):
    """A signal came while no worker was running."""


def _stop(number: int, _frame: Any) -> None:
    if number != signal.SIGUSR1:
        raise _Stopped(signal.Signals(number))


@contextlib.contextmanager
def _handling_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _connected(job: Job) -> contextlib.AbstractContextManager[list[Connection]]:
    return connected([job.hosts[node] for node in job.nodes], job.route, job.variables)


def _check(job: Job, connections: list[Connection]) -> tuple[list[list[int]], list[Facts]]:
    """Every host's slots, and the facts of those that this launcher starts."""
    answers = ask(connections, {"check": {"folder": str(Path.cwd()), "script": [job.kind, job.script]}}, "facts")
    facts = {c.host: Facts(**answers[c]) for c in connections if c in answers}
    slots = checks.slots_of({c.host: c.problem or facts[c.host] for c in connections})
    # A host that another launcher starts is taken to be like this one.
    gpus = next(iter(facts.values())).gpus
    return [slots.get(host) or host.chosen_slots(0 if host.slots else gpus) for host in job.hosts], list(facts.values())


def dry_run(job: Job) -> str:
    """It connects only if it must count a host's GPUs."""
    if all(host.slots for host in job.hosts):
        return job.describe(list(checks.slots_of(dict.fromkeys(job.hosts, Facts({}, 0, [], []))).values()))
    with _connected(job) as connections:
        return job.describe(_check(job, connections)[0])


def _attempt(job: Job, restarts: int, sink: Sink | None) -> Outcome:
    with _connected(job) as connections:
        slots, facts = _check(job, connections)
        address, port, first = job.rendezvous_address(facts), job.master_port, connections[0]
        if not job.node_rank and not (port := ask([first], {"listen": [address, port]}, "port").get(first, 0)):
            raise ZerofitError(f"{first.host.name} {first.problem}")
        interactive = not sink and sys.stdout.isatty() and sys.stderr.isatty()
        output = Output(sum(map(len, slots)), job.log_dir, sink, interactive=interactive)
        columns = max(shutil.get_terminal_size().columns - len(output.prefix(0)), 20) if interactive else 0
        parts = job.parts(slots, address, port, restarts, columns)
        mine = {connection: parts[node] for connection, node in zip(connections, job.nodes, strict=True)}
        ranks = {part.first_rank + at: each for each, part in mine.items() for at in range(len(part.slots))}
        supervision = Supervision(job, ranks, output)
        with _handling_signals(supervision.pass_on):
            for connection, part in mine.items():
                connection.send({"start": dataclasses.asdict(part)})
            outcome = supervision.follow()
        return dataclasses.replace(outcome, cause="signal") if supervision.stopped_by else outcome


def _attempts(job: Job, sink: Sink | None) -> Outcome:
    for restarts in itertools.count():
        try:
            outcome = _attempt(job, restarts, sink)
            is_final = outcome.cause == "signal"
        except ZerofitError as error:
            outcome, is_final = Outcome(1, str(error), "hosts"), not restarts
            time.sleep(_RETRY_SECONDS if 0 < restarts < job.max_restarts else 0)  # a lost host may be on its way back
        if is_final or not outcome.code or restarts == job.max_restarts:
            break
        print(f"zerofit launch: {outcome.explanation}\nRestart {restarts + 1} of {job.max_restarts}.", file=sys.stderr)
    return outcome


def launch(job: Job, sink: Sink | None = None) -> Outcome:
    """With a `sink`, the workers' output goes there and not to the terminal."""
    try:
        with _handling_signals(_stop):
            return _attempts(job, sink)
    except _Stopped as stopped:
        return Outcome(128 + stopped.args[0], f"Stopped by {stopped.args[0].name}.", "signal")
