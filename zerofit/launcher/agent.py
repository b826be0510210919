"""The supervisor on one host. It starts the workers, relays their output, and ends them when its input ends."""

import contextlib
import fcntl
import os
import pty
import selectors
import socket
import struct
import subprocess
import sys
import termios
import tty
from typing import Any

from zerofit.launcher import resources
from zerofit.launcher.process_group import KeptProcess
from zerofit.launcher.protocol import HostJob, MessageReader, encode

_LOOPBACK = "127.0.0.1"


def _worker_environment(job: HostJob, rank: int, port: int) -> dict[str, str]:
    loopback = resources.loopback_interface()
    defaults = {
        "OMP_NUM_THREADS": max(1, resources.usable_cores() // job.workers),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "PYTHONUNBUFFERED": 1,
    }
    place = {
        **dict.fromkeys(("RANK", "LOCAL_RANK"), rank),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"), job.workers),
        **{"GROUP_RANK": 0, "CROSS_RANK": 0, "CROSS_SIZE": 1, "MASTER_ADDR": _LOOPBACK, "MASTER_PORT": port},
        "TORCHELASTIC_USE_AGENT_STORE": True,  # tells torch that the store is already being served
    }
    return {name: str(value) for name, value in {**defaults, **os.environ, **job.environment, **place}.items()}


def _output_channel(columns: int) -> tuple[int, int]:
    """The reading and the writing end. Programs draw progress bars only on a terminal."""
    if not columns:
        return os.pipe()
    reading, writing = pty.openpty()
    tty.setraw(writing)
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    return reading, writing


def _tell(message: dict[str, Any]) -> None:
    sys.stdout.buffer.write(encode(message))
    sys.stdout.buffer.flush()


class Agent:
    def __init__(self, orders: MessageReader, exits: contextlib.ExitStack) -> None:
        self._orders, self._exits = orders, exits
        self._selector = selectors.DefaultSelector()
        self._selector.register(orders.descriptor, selectors.EVENT_READ)
        self._workers: dict[int, KeptProcess] = {}

    def _start(self, command: list[str], **options: Any) -> KeptProcess:
        process = KeptProcess(command, **options)
        self._exits.callback(process.end)
        return process

    def start(self, job: HostJob) -> None:
        with socket.create_server((_LOOPBACK, job.master_port), backlog=4096) as listener:
            port, descriptor = listener.getsockname()[1], listener.fileno()
            server = [sys.executable, "-m", "zerofit.launcher.store_server", str(descriptor)]
            self._start(server, pass_fds=[descriptor], stdout=subprocess.DEVNULL)
        for rank in range(job.workers):
            channels = {stream: _output_channel(job.terminal_columns) for stream in ("stdout", "stderr")}
            ends = {stream: writing for stream, (_, writing) in channels.items()}
            self._workers[rank] = self._start(job.command, env=_worker_environment(job, rank, port), **ends)
            for stream, (reading, writing) in channels.items():
                os.close(writing)
                os.set_blocking(reading, False)
                self._selector.register(reading, selectors.EVENT_READ, (rank, stream))

    def supervise(self) -> None:
        while self._workers:
            for key, _ in self._selector.select(timeout=0.05):
                if key.data:
                    self._relay(key)
                elif (orders := self._orders.read()) is None:
                    return
                else:
                    self.obey(orders)
            for rank in [rank for rank, worker in self._workers.items() if worker.process.poll() is not None]:
                self._report_exit(rank)

    def obey(self, orders: list[dict[str, Any]]) -> None:
        for order in orders:
            for worker in self._workers.values():
                worker.send_signal(order["signal"])

    def _relay(self, key: selectors.SelectorKey) -> bool:
        """Whether there was output."""
        try:
            output = os.read(key.fd, 1 << 16)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal reports its end
            output = b""
        if output:
            _tell({"rank": key.data[0], "stream": key.data[1], "output": output.decode("latin-1")})
        else:
            self._selector.unregister(key.fd)
            os.close(key.fd)
        return bool(output)

    def _report_exit(self, rank: int) -> None:
        worker = self._workers.pop(rank)
        worker.end()  # what it left running
        for key in [key for key in self._selector.get_map().values() if key.data and key.data[0] == rank]:
            while self._relay(key):
                pass
        _tell({"rank": rank, "exit": worker.process.returncode})


def main() -> None:
    orders, first = MessageReader(sys.stdin.fileno()), None
    while not first:
        if (first := orders.read()) is None:
            return
    with contextlib.suppress(BrokenPipeError), contextlib.ExitStack() as exits:
        agent = Agent(orders, exits)
        try:
            agent.start(HostJob(**first[0]))
        except OSError as error:
            _tell({"error": f"The job could not start: {error}"})
            return
        agent.obey(first[1:])
        agent.supervise()


if __name__ == "__main__":
    main()
