"""The launcher's end of the pipe to one agent."""

import contextlib
import os
import queue
import select
import signal
import subprocess
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any

from zerofit.errors import ZerofitError
from zerofit.launcher.hosts import Host
from zerofit.launcher.protocol import HEARTBEAT_SECONDS, MessageReader, encode
from zerofit.launcher.routes import Route, first_line

# A jump host's sshd refuses some at random from the tenth on.
_MOST_LOGINS_AT_ONCE = 9
_LOGIN_SECONDS = 20
_HINTS = {
    "Permission denied": "zerofit cannot type a password: put your key on that host, or into ssh-agent.",
    "Host key verification failed": "Connect once with ssh, and check its key.",
    "No module named": "Install zerofit there.",
    "not found": "Each host needs this Python at the same path.",
    "No such file": "Each host needs this Python at the same path.",
}


class Connection:
    def __init__(self, host: Host, route: Route, variables: dict[str, str]) -> None:
        self.host, self._patience = host, None if route.is_direct(host) else route.timeout
        self.problem: str | None = None
        """Why this agent is lost."""
        self.has_answered = False
        command, pipe = route.command(host), subprocess.PIPE
        try:
            # With no terminal, Ctrl-C reaches the workers once, through the launcher, and ssh cannot wait at a prompt.
            self._process = subprocess.Popen(
                command,
                stdin=pipe,
                stdout=pipe,
                stderr=pipe,
                bufsize=0,
                env=route.environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise ZerofitError(
                f"{host.name} needs {command[0]}, which cannot be run here ({error.strerror})."
            ) from None
        assert self._process.stdout and self._process.stderr
        self._reader, self._errors = MessageReader(self._process.stdout.fileno()), self._process.stderr.fileno()
        self.descriptors = [self._reader.descriptor, self._errors]
        self._complaints, self._last_heard = b"", time.monotonic() + _LOGIN_SECONDS
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._outbox.put(first_line(variables))
        # A thread, so that the heartbeat goes on while the launcher's own output is blocked.
        threading.Thread(target=self._write, daemon=True).start()

    def send(self, message: dict[str, Any]) -> None:
        """It never blocks, and a signal handler may call it."""
        self._outbox.put(encode(message))

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while True:
                try:
                    data = self._outbox.get(timeout=HEARTBEAT_SECONDS)
                except queue.Empty:
                    data = encode({})
                if data is None:
                    return
                while data:
                    data = data[pipe.write(data) :]

    def receive(self, ready: set[int], now: float) -> list[dict[str, Any]]:
        """`ready` are the descriptors that could be read at the time `now`."""
        if self._errors in ready:
            self._read_complaints()
        if self._reader.descriptor not in ready:
            if self._patience and now - self._last_heard > self._patience:
                self._lose(f"has not answered for {self._patience:g} s. Check its network, or raise --host-timeout.")
            return []
        if (messages := self._reader.read()) is None:
            self._lose(self._why_it_ended())
        for message in messages or ():
            self.has_answered, self._last_heard = True, now
            if "error" in message:
                self._lose(message["error"])
        return messages or []

    def _read_complaints(self) -> None:
        if text := os.read(self._errors, 1 << 16):
            self._complaints = (self._complaints + text)[-4096:]
        else:
            self.descriptors.remove(self._errors)

    def _why_it_ended(self) -> str:
        while self._errors in self.descriptors and _ready([self._errors], 0.5):
            self._read_complaints()
        lines = self._complaints.decode(errors="replace").strip().splitlines()[-3:]
        said = "".join(filter(str.isprintable, " / ".join(lines)))
        hint = next((hint for words, hint in _HINTS.items() if words in said), "")
        what = "lost its agent, or the connection to it." if self.has_answered else "cannot be started."
        return " ".join(filter(None, (what, said and f"({said})", hint)))

    def _lose(self, problem: str) -> None:
        self.problem, self.descriptors = self.problem or problem, []

    def abort(self) -> None:
        self._outbox.put(None)

    def close(self, deadline: float) -> None:
        assert self._process.stdout and self._process.stderr
        self._process.stdout.close()
        self._process.stderr.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(max(0, deadline - time.monotonic()))
        if self._process.returncode is None:
            os.killpg(self._process.pid, signal.SIGKILL)  # with ssh goes its ProxyCommand
            self._process.wait()


def _ready(descriptors: Iterable[int], seconds: float) -> set[int]:
    watcher = select.poll()  # select() stops at 1024 descriptors
    for descriptor in descriptors:
        watcher.register(descriptor, select.POLLIN)
    return {descriptor for descriptor, _ in watcher.poll(1000 * seconds)}


def poll(connections: list[Connection]) -> Iterator[tuple[Connection, dict[str, Any]]]:
    """What arrives within a tenth of a second."""
    now, ready = time.monotonic(), _ready((each for c in connections for each in c.descriptors), 0.1)
    for connection in (c for c in connections if not c.problem):
        yield from ((connection, message) for message in connection.receive(ready, now))


def ask(connections: list[Connection], question: dict[str, Any], answer: str) -> dict[Connection, Any]:
    """All at once. Those that give no answer have a `problem`."""
    answers: dict[Connection, Any] = {}
    for connection in connections:
        connection.send(question)
    while any(not c.problem and c not in answers for c in connections):
        answers |= {connection: message[answer] for connection, message in poll(connections) if answer in message}
    return answers


@contextlib.contextmanager
def connected(hosts: list[Host], route: Route, variables: dict[str, str]) -> Iterator[list[Connection]]:
    connections: list[Connection] = []
    try:
        for host in hosts:
            connections.append(Connection(host, route, variables))
            while sum(not (c.has_answered or c.problem) for c in connections) >= _MOST_LOGINS_AT_ONCE:
                list(poll(connections))
        yield connections
    finally:
        for connection in connections:
            connection.abort()
        deadline = time.monotonic() + 3
        for connection in connections:
            connection.close(deadline)
