"""What the user asked for, and each host's part of it."""

import ipaddress
import itertools
import math
import shlex
import sys
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from zerofit.launcher.hosts import Host
from zerofit.launcher.protocol import LOOPBACK, Facts, HostJob
from zerofit.launcher.routes import Route, local_addresses


@dataclass(frozen=True)
class Job:
    script: str
    arguments: list[str]
    hosts: list[Host]
    kind: Literal["file", "module", "program"]
    route: Route
    node_rank: int | None
    """If set, each host has a launcher of its own, and this one starts only that host's workers."""
    variables: dict[str, str]
    master_address: str | None
    master_port: int
    pass_local_rank: bool
    bind_cores: bool
    log_dir: Path | None
    max_restarts: int
    stall_seconds: float
    save_seconds: float
    deadline_seconds: float = math.inf
    memory_limit: int | None = None
    """As in HostJob."""
    run_id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def nodes(self) -> list[int]:
        """Those that this launcher starts."""
        return list(range(len(self.hosts))) if self.node_rank is None else [self.node_rank]

    def rendezvous_address(self, facts: list[Facts]) -> str:
        """One that ssh has just used beats a name, which may be an alias that only this user's ssh knows."""
        if self.master_address or len(self.hosts) == 1:
            return self.master_address or LOOPBACK
        used = []
        if self.route.kind == "ssh" and facts and self.route.is_direct(self.hosts[0]):
            used = [address for address in facts[1].ssh_addresses[:1] if address in local_addresses()]
        elif self.route.kind == "ssh" and facts:
            used = facts[0].ssh_addresses[1:]
        return next((each for each in used if not ipaddress.ip_address(each).is_loopback), self.hosts[0].name)

    def parts(self, slots: list[list[int]], address: str, port: int, restarts: int, columns: int) -> list[HostJob]:
        """`slots` has every host's."""
        interpreter = {"file": [sys.executable, "--"], "module": [sys.executable, "-m"], "program": []}[self.kind]
        firsts = [0, *itertools.accumulate(map(len, slots))]
        return [
            HostJob(
                command=[*interpreter, self.script, *self.arguments],
                local_rank_at=len(interpreter) + 1 if self.pass_local_rank else None,
                slots=slots[node],
                first_rank=firsts[node],
                world_size=firsts[-1],
                node=node,
                nodes=len(self.hosts),
                master_address=address,
                master_port=port,
                master_is_up=self.node_rank is None,
                run_id=self.run_id if self.node_rank is None else "none",
                restarts=restarts,
                max_restarts=self.max_restarts,
                bind_cores=self.bind_cores,
                terminal_columns=columns,
                memory_limit=self.memory_limit,
            )
            for node in range(len(self.hosts))
        ]

    def describe(self, slots: list[list[int]]) -> str:
        """Without the variables' values, which may be secrets."""
        rows = [("rank", "host", "slot", "command")]
        for host, part in zip(self.hosts, self.parts(slots, "", 0, 0, 0), strict=True):
            for at, slot in enumerate(part.slots):
                rows.append((str(part.first_rank + at), host.name, str(slot), shlex.join(part.command_of(at))))
        width = max(len(row[1]) for row in rows)
        lines = [f"{rank:<6}{host:<{width}}  {slot:<6}{command}" for rank, host, slot, command in rows]
        hosts = [self.hosts[node] for node in self.nodes]
        agents = [f"{host.name}: {shlex.join(self.route.command(host))}" for host in hosts]
        port = f"port {self.master_port}" if self.master_port else "a free port"
        rendezvous = f"The ranks meet at {self.rendezvous_address([])}, on {port}."
        variables = f"Variables: {', '.join(self.variables) or 'none'}"
        return "\n".join([*lines, "", rendezvous, variables, "Agents:", *agents])
