"""The supervisor on one host. It obeys the launcher, and ends its workers when the launcher is gone or silent."""

import contextlib
import dataclasses
import ipaddress
import os
import select
import signal
import socket
import subprocess
import sys
import time
from typing import Any

from zerofit.errors import ZerofitError
from zerofit.launcher import checks
from zerofit.launcher.process_group import KeptProcess
from zerofit.launcher.protocol import HEARTBEAT_SECONDS, LOOPBACK, HostJob, MessageReader, encode
from zerofit.launcher.workers import Workers

_INPUT, _OUTPUT = 0, 1
_MOST_UNSENT_BYTES = 1 << 20
_CONNECT_SECONDS = 10


def _listen(address: str, port: int) -> socket.socket:
    """On that address alone if it is this host's. A name for it may resolve to loopback here, or to a proxy."""
    family, own = socket.AF_INET, ""
    with contextlib.suppress(OSError):
        family, _, _, _, found = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        if address in (found[0], "localhost") or not ipaddress.ip_address(found[0]).is_loopback:
            socket.create_server((str(found[0]), 0), family=family).close()
            own = str(found[0])
    try:
        both = family == socket.AF_INET6 and not own and socket.has_dualstack_ipv6()
        return socket.create_server((own, port), family=family, backlog=4096, dualstack_ipv6=both)
    except OSError as error:
        raise ZerofitError(f"cannot listen on port {port} ({error.strerror}). Pass another --master-port.") from None


def _check_master(job: HostJob) -> None:
    try:
        socket.create_connection((job.master_address, job.master_port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise ZerofitError(
            f"cannot reach the first host at {job.master_address}, port {job.master_port} ({error.strerror or error}). "
            "Pass an address that it can reach as --master-addr, or an open port as --master-port."
        ) from None


class Agent:
    def __init__(self, patience: float, exits: contextlib.ExitStack) -> None:
        self._patience, self._exits = patience, exits
        self._orders, self._unsent = MessageReader(_INPUT), bytearray()
        self._workers = Workers(exits)
        self._store: KeptProcess | None = None
        self.signals: list[str] = []
        self._last_heard, self._last_beat = time.monotonic(), 0.0

    def run(self) -> None:
        """It never blocks on its output: over a cut link that would keep the workers alive for good."""
        os.set_blocking(_OUTPUT, False)
        while True:
            watcher = select.poll()
            for descriptor in (_INPUT, *(self._workers.channels if len(self._unsent) < _MOST_UNSENT_BYTES else ())):
                watcher.register(descriptor, select.POLLIN)
            if self._unsent:
                watcher.register(_OUTPUT, select.POLLOUT)
            now, ready = time.monotonic(), {descriptor for descriptor, _ in watcher.poll(50)}
            if _INPUT in ready:
                if (orders := self._orders.read()) is None:
                    return
                for order in orders:
                    self._obey(order)
                self._last_heard = time.monotonic()
            elif self._patience and now - self._last_heard > self._patience:
                return
            self._tell(*filter(None, map(self._workers.read, ready)))
            self._tell(*self._workers.kill_oversized(), *self._workers.exits())
            while self.signals:
                self._tell({"signalled": self.signals.pop(0)})
            if self._store and (code := self._store.process.poll()) is not None:
                self._store = None
                self._tell({"error": f"lost the job's store, which ended with code {code}. Check that torch imports."})
            if now - self._last_beat > HEARTBEAT_SECONDS and len(self._unsent) < _MOST_UNSENT_BYTES:
                self._last_beat = now
                self._tell({"stepped": self._workers.have_stepped()})
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: os.write(_OUTPUT, self._unsent) if self._unsent else 0]

    def _tell(self, *messages: dict[str, Any]) -> None:
        self._unsent += b"".join(map(encode, messages))

    def _obey(self, order: dict[str, Any]) -> None:
        try:
            match order:
                case {"check": question}:
                    self._tell({"facts": dataclasses.asdict(checks.look_around(**question))})
                case {"listen": [address, port]}:
                    self._tell({"port": self._serve_store(address, port)})
                case {"start": fields}:
                    if (job := HostJob(**fields)).master_is_up and job.master_address != LOOPBACK:
                        _check_master(job)
                    self._workers.start(job)
                case {"signal": name}:
                    self._workers.send_signal(signal.Signals[name])
                case {"stacks": _}:
                    self._tell(*self._workers.show_stacks())
        except ZerofitError as error:
            self._tell({"error": str(error)})
        except (OSError, subprocess.SubprocessError) as error:
            self._tell({"error": f"could not start the job: {error}"})

    def _serve_store(self, address: str, port: int) -> int:
        with _listen(address, port) as listener:
            command = [sys.executable, "-m", "zerofit.launcher.store_server", str(listener.fileno())]
            self._store = KeptProcess(command, pass_fds=[listener.fileno()], stdout=subprocess.DEVNULL)
            self._exits.callback(self._store.end)
            return int(listener.getsockname()[1])


def main() -> None:
    with contextlib.suppress(ConnectionError), contextlib.ExitStack() as exits:
        agent = Agent(float(sys.argv[1]), exits)
        # A scheduler may signal the agents, and the workers need theirs while they save.
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, lambda number, _: agent.signals.append(signal.Signals(number).name))
        agent.run()


if __name__ == "__main__":
    main()
