"""One host's worker processes: their devices, cores and variables, and the pipes from them."""

import contextlib
import fcntl
import os
import pty
import struct
import termios
import time
import tty
from collections.abc import Iterator
from typing import Any

from zerofit.launcher import environment, heartbeat, resources
from zerofit.launcher.memory import MemoryWatch
from zerofit.launcher.process_group import KeptProcess
from zerofit.launcher.protocol import LOOPBACK, HostJob


def _host_variables(job: HostJob) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, resources.usable_cores() // len(job.slots))), "PYTHONUNBUFFERED": "1"}
    if job.nodes == 1 and job.master_address == LOOPBACK:
        defaults |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), resources.loopback_interface())
    gpus = resources.visible_gpus()
    devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[slot] for slot in job.slots)} if gpus else {}
    return {**defaults, **os.environ, **devices}


def _output_channel(columns: int) -> tuple[int, int]:
    """The reading and the writing end. Programs draw progress bars only on a terminal."""
    if not columns:
        return os.pipe()
    reading, writing = pty.openpty()
    tty.setraw(writing)
    fcntl.ioctl(writing, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))
    return reading, writing


class Workers:
    def __init__(self, exits: contextlib.ExitStack) -> None:
        self._exits = exits
        self._running: dict[int, KeptProcess] = {}
        self.channels: dict[int, tuple[int, str]] = {}
        """By descriptor, the rank and the stream that it brings."""
        self._watch: MemoryWatch | None = None
        self._heartbeat_reader, self._heartbeat_writer = os.pipe()
        for end in (self._heartbeat_reader, self._heartbeat_writer):
            os.set_blocking(end, False)

    def start(self, job: HostJob) -> None:
        variables = _host_variables(job) | heartbeat.variable_for(self._heartbeat_writer)
        if job.memory_limit is not None:
            self._watch = MemoryWatch(0 if variables.get("CUDA_VISIBLE_DEVICES") else job.memory_limit)
        for local_rank, cores in enumerate(resources.share_cores(len(job.slots))):
            rank, ends = job.first_rank + local_rank, {}
            for stream in ("stdout", "stderr"):
                reading, ends[stream] = _output_channel(job.terminal_columns)
                os.set_blocking(reading, False)
                self.channels[reading] = rank, stream
            self._running[rank] = KeptProcess(
                job.command_of(local_rank),
                cores=cores if job.bind_cores else None,
                env=variables | environment.of_worker(job, local_rank),
                pass_fds=[self._heartbeat_writer],
                **ends,
            )
            self._exits.callback(self._running[rank].end)
            for writing in ends.values():
                os.close(writing)

    def send_signal(self, number: int) -> None:
        for worker in list(self._running.values()):
            worker.send_signal(number)

    def show_stacks(self) -> Iterator[dict[str, Any]]:
        for rank, worker in self._running.items():
            worker.send_signal(heartbeat.STACK_SIGNAL)
            time.sleep(0.05)  # so that one rank's lines stay together
            yield from self._drain(rank)

    def kill_oversized(self) -> Iterator[dict[str, Any]]:
        pids = {rank: worker.process.pid for rank, worker in self._running.items()}
        for rank, peak in self._watch.offenders(pids).items() if self._watch else ():
            self._running[rank].end()
            yield {"rank": rank, "outgrew": peak}

    def have_stepped(self) -> bool:
        """Since the last call."""
        with contextlib.suppress(BlockingIOError):
            return bool(os.read(self._heartbeat_reader, 1 << 16))
        return False

    def read(self, descriptor: int) -> dict[str, Any] | None:
        if descriptor not in self.channels:
            return None
        try:
            output = os.read(descriptor, 1 << 16)
        except BlockingIOError:
            return None
        except OSError:  # how a terminal reports its end
            output = b""
        if output:
            rank, stream = self.channels[descriptor]
            return {"rank": rank, "stream": stream, "output": output.decode("latin-1")}
        del self.channels[descriptor]
        os.close(descriptor)
        return None

    def _drain(self, rank: int) -> Iterator[dict[str, Any]]:
        for descriptor in [descriptor for descriptor, (owner, _) in self.channels.items() if owner == rank]:
            for _ in range(64):  # something may be writing still
                if not (message := self.read(descriptor)):
                    break
                yield message

    def exits(self) -> Iterator[dict[str, Any]]:
        """Each after that worker's last output."""
        for rank in [rank for rank, worker in self._running.items() if worker.process.poll() is not None]:
            worker = self._running.pop(rank)
            worker.end()  # what it left running
            yield from self._drain(rank)
            yield {"rank": rank, "exit": worker.process.returncode}
