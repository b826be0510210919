"""What the launcher and an agent say to each other: one JSON object a line.

    launcher                            agent
    {"check": {"folder", "script"}}     {"facts": Facts}
    {"listen": [address, port]}         {"port": number}, on the first host only
    {"start": HostJob}                  {"rank", "stream", "output"}, and {"rank", "exit"} for each worker
                                        {"rank", "outgrew": bytes}, for a worker that it kills for its memory
    {"signal": name}, {"stacks": 1}
    {}, every second                    {"stepped": whether a worker has made a step}, every second
                                        {"signalled": name}, if it got a signal itself
                                        {"error": text}, if it cannot go on

The end of the pipe, or silence on it, ends the job.
"""

import json
import os
from dataclasses import dataclass
from typing import Any

HEARTBEAT_SECONDS = 1.0
LOOPBACK = "127.0.0.1"
# A login shell may print before the agent does.
_MARK = b"@zerofit "


@dataclass(frozen=True)
class Facts:
    versions: dict[str, str]
    gpus: int
    problems: list[str]
    ssh_addresses: list[str]
    """The client's and the server's, if the agent was reached over ssh."""


@dataclass(frozen=True)
class HostJob:
    command: list[str]
    local_rank_at: int | None
    """Where `--local_rank` goes into the command."""
    slots: list[int]
    first_rank: int
    world_size: int
    node: int
    nodes: int
    master_address: str
    master_port: int
    master_is_up: bool
    run_id: str
    restarts: int
    max_restarts: int
    bind_cores: bool
    terminal_columns: int
    """Above 0, the workers write to a terminal this wide."""
    memory_limit: int | None
    """If set, the agent kills a CPU worker whose RSS passes it, unless it is 0, and one that endangers the host."""

    def command_of(self, local_rank: int) -> list[str]:
        at = self.local_rank_at
        return self.command if at is None else [*self.command[:at], f"--local_rank={local_rank}", *self.command[at:]]


def encode(message: dict[str, Any]) -> bytes:
    return _MARK + json.dumps(message).encode() + b"\n"


class MessageReader:
    """For a pipe that `select` watches, which a buffered file would read ahead of."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._partial = b""

    def read(self) -> list[dict[str, Any]] | None:
        """The messages that one read completes, or None at the end of the pipe."""
        chunk = os.read(self.descriptor, 1 << 16)
        if not chunk:
            return None
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return [json.loads(line.partition(_MARK)[2]) for line in lines if _MARK in line]
