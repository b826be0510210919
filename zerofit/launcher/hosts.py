"""Which hosts and slots a job gets: the hostfile, `--include`, `--exclude` and the two counts."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from zerofit.config.text import read_text
from zerofit.errors import ZerofitError, some_of

# Nothing that ssh could take for an option, or that a ProxyCommand's shell would act on.
_NAME = re.compile(r"(\w[\w.-]*@)?[\w:][\w.:-]*", re.ASCII)
_LINE = re.compile(r"(\S+)(?:\s+slots\s*=\s*(.*))?", re.IGNORECASE)
_MOST_SLOTS = 4096


@dataclass(frozen=True)
class Host:
    name: str
    slots: int | None = None
    """If None, as many as it has GPUs."""
    user: str = ""
    only: frozenset[int] | None = None
    without: frozenset[int] = frozenset()
    wanted: int | None = None

    def chosen_slots(self, gpus: int) -> list[int]:
        """On a host without GPUs a slot is a process, and it has as many as are asked for."""
        named = (self.only or frozenset()) | self.without
        count = self.slots or gpus or max(self.wanted or 1, max(self.only or [0]) + 1)
        has = f"has {count} slot{'s' * (count > 1)}" if self.slots or not gpus else f"has {gpus} GPU{'s' * (gpus > 1)}"
        if unknown := [slot for slot in named if slot >= count]:
            raise ZerofitError(f"{has}, numbered from 0, so there is no slot {min(unknown)}. Correct the filter.")
        slots = sorted(set(range(count) if self.only is None else self.only) - self.without)[: self.wanted]
        if len(slots) < (self.wanted or 0):
            on_cpu = ", or set CUDA_VISIBLE_DEVICES= to run on the CPU" if gpus and not self.slots else ""
            raise ZerofitError(
                f"{has}, and {len(slots)} to use, but --num-procs is {self.wanted}. Ask for fewer{on_cpu}."
            )
        if gpus and slots and slots[-1] >= gpus:
            raise ZerofitError(f"needs {slots[-1] + 1} GPUs for its slots, and has {gpus}. Give it fewer slots.")
        return slots


def host_named(text: str, slots: int | None = None) -> Host:
    if not _NAME.fullmatch(text):
        raise ZerofitError(f"{text[:80]!r} is not a host name. Write `host` or `user@host`.")
    user, _, name = text.rpartition("@")
    return Host(name, slots, user)


def _parse_line(line: str) -> Host:
    if not (match := _LINE.fullmatch(line)):
        raise ZerofitError(f"{line[:80]!r} cannot be read. Write `host slots=N`, or only the host.")
    count = match[2]
    if count is not None and not (re.fullmatch(r"[0-9]{1,9}", count) and 0 < int(count) <= _MOST_SLOTS):
        raise ZerofitError(f"slots is {count[:80]!r}. Write a whole number from 1 to {_MOST_SLOTS}.")
    return host_named(match[1], None if count is None else int(count))


def read_hostfile(path: Path) -> list[Host]:
    hosts: list[Host] = []
    lines: dict[str, int] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        try:
            hosts.append(host := _parse_line(line))
            if (first := lines.setdefault(host.name.lower(), number)) != number:
                raise ZerofitError(f"{host.name} is already on line {first}. Keep one line, with all its slots.")
        except ZerofitError as error:
            raise ZerofitError(f"{path}, line {number}: {error}") from None
    if not hosts:
        raise ZerofitError(f"{path}: names no host. Write a line `host slots=N` for each.")
    return hosts


def _parse_filter(flag: str, text: str, hosts: list[Host]) -> dict[str, frozenset[int] | None]:
    """By host, the slots that it names, or None for all."""
    known, found = [host.name for host in hosts], {}
    for part in map(str.strip, text.split("@")):
        has_slots = ":" in part and part not in known  # an IPv6 address has colons of its own
        name, _, slots = part.rpartition(":") if has_slots else (part, "", "")
        if name not in known:
            raise ZerofitError(f"{flag} names the unknown host {name!r}. The hosts are {some_of(known, 10)}.")
        if name in found:
            raise ZerofitError(f"{flag} names {name} twice. List its slots together, as in {name}:0,2.")
        if has_slots and not re.fullmatch(r"[0-9]{1,3}(, *[0-9]{1,3})*", slots):
            raise ZerofitError(f"{flag} gives {name} the slots {slots!r}. Write numbers with commas, as in {name}:0,2.")
        found[name] = frozenset(map(int, slots.split(","))) if has_slots else None
    return found


def select(
    hosts: list[Host], include: str | None, exclude: str | None, nodes: int | None, processes: int | None
) -> list[Host]:
    """In the hostfile's order, whatever the filter's."""
    if exclude:
        named = _parse_filter("--exclude", exclude, hosts)
        without = {host.name: named.get(host.name, frozenset()) for host in hosts}
    if include:
        named = _parse_filter("--include", include, hosts)
        hosts = [replace(host, only=named[host.name]) for host in hosts if host.name in named]
    if exclude:
        hosts = [replace(host, without=slots) for host in hosts if (slots := without[host.name]) is not None]
    hosts = [host for host in hosts if not host.slots or _has_slots_left(host)]
    if not hosts:
        raise ZerofitError("--include and --exclude leave no slot. Correct them.")
    if nodes and nodes > len(hosts):
        raise ZerofitError(f"--num-nodes is {nodes}, but the job has {len(hosts)} to choose from. List more hosts.")
    return [replace(host, wanted=processes) for host in hosts[:nodes]]


def _has_slots_left(host: Host) -> bool:
    try:
        return bool(host.chosen_slots(0))
    except ZerofitError as error:
        raise ZerofitError(f"{host.name} {error}") from None
