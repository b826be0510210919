"""What the launcher and an agent say to each other: one JSON object a line."""

import json
import os
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class HostJob:
    """The launcher's first line. Later ones are {"signal": number}; the end of the pipe ends the job.

    The agent answers with {"rank", "stream", "output"} and {"rank", "exit"}.
    """

    command: list[str]
    workers: int
    environment: dict[str, str]
    master_port: int
    """0 takes a free one."""
    terminal_columns: int
    """Above 0, the workers write to a terminal this wide."""


def encode(message: dict[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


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
        return [json.loads(line) for line in lines]
