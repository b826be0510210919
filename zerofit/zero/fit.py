"""Whether a plan fits the device, the host and the disk."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from zerofit.comm.bootstrap import find_place
from zerofit.device import Tier
from zerofit.errors import size_text
from zerofit.launcher.memory import free_host_bytes
from zerofit.zero.plan import Bytes


def can_spare(size: int, ranks: int) -> bool:
    """Whether each rank on this host can take that many bytes, and leave half of the free memory."""
    return 2 * size * min(ranks, find_place().local_size or 8) < free_host_bytes()


def free_disk_bytes(folder: Path | None) -> int | None:
    return shutil.disk_usage(folder).free if folder and folder.is_dir() else None


@dataclass(frozen=True)
class Room:
    """The bytes that one rank can use. A device of None is the host's memory; a disk of None is not known."""

    device: int | None
    host: int
    disk: int | None
    neighbours: int = 1
    """The ranks on this host, among which its memory and disk were divided."""

    def shortage(self, need: Bytes) -> str | None:
        """What does not fit, with its bytes by kind."""
        for tier, room in {"device": self.device, "host": self.host, "disk": self.disk}.items():
            kinds: Counter[str] = Counter()
            for (kind, its_tier), count in need.items():
                kinds[kind] += count * (self._where(its_tier) == tier)
            if room is not None and kinds.total() > room:
                listed = ", ".join(f"{kind} {size_text(count)}" for kind, count in kinds.items() if count)
                return f"needs {size_text(kinds.total())} on the {tier} ({listed}), but has {size_text(room)}"
        return None

    def _where(self, tier: Tier) -> Tier:
        return "host" if tier == "device" and self.device is None else tier
