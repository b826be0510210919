"""Whether a plan fits the device, the host and the disk."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from zerofit.comm.world import World
from zerofit.config.schema import Config
from zerofit.device import Device, Tier
from zerofit.engine.build.sizing import Sizing
from zerofit.errors import size_text
from zerofit.launcher.memory import free_host_bytes
from zerofit.low_precision import packed
from zerofit.zero.plan.memory_plan import Bytes
from zerofit.zero.registry import Registry


def free_disk_bytes(folder: Path | None) -> int | None:
    return shutil.disk_usage(folder).free if folder and folder.is_dir() else None


def _free_on_disks(folders: list[Path]) -> int | None:
    """In all. Whether each disk holds its own part shows when the swap files are reserved."""
    free = {folder.stat().st_dev if folder.is_dir() else None: free_disk_bytes(folder) for folder in folders}
    return None if not free or None in free.values() else sum(filter(None, free.values()))


@dataclass(frozen=True)
class Capacity:
    """The bytes that one rank can use. A device of None is the host's memory; a disk of None is not known."""

    device: int | None
    host: int
    disk: int | None
    neighbours: int = 1
    """The ranks on this host, among which its memory and disk were divided."""

    def shortage(self, need: Bytes) -> str | None:
        """What does not fit, with its bytes by kind."""
        for tier, capacity in {"device": self.device, "host": self.host, "disk": self.disk}.items():
            kinds: Counter[str] = Counter()
            for (kind, its_tier), count in need.items():
                kinds[kind] += count if self._where(its_tier) == tier else 0
            if capacity is not None and kinds.total() > capacity:
                listed = ", ".join(f"{kind} {size_text(count)}" for kind, count in kinds.items() if count)
                return f"needs {size_text(kinds.total())} on the {tier} ({listed}), but has {size_text(capacity)}"
        return None

    def _where(self, tier: Tier) -> Tier:
        return "host" if tier == "device" and self.device is None else tier


def capacity_of(sizing: Sizing, config: Config, world: World, device: Device, neighbours: int) -> Capacity:
    model, reaches = sizing.model, sizing.reaches
    # What the model and the optimizer hold already is freed as it is sharded.
    state = (value for optimizer in reaches for entry in optimizer.state.values() for value in entry.values())
    parts = [part for weight in model.parameters() for part in packed.parts_or_itself(weight)]
    held = [*parts, *(parameter.grad for parameter in model.parameters()), *state]
    init_shards = Registry.of(world).init_shards
    dense = [init_shards.held_of(each) for each in held if isinstance(each, Tensor) and not each.is_sparse]
    own = {kind: sum(tensor.nbytes for tensor in dense if tensor.device.type == kind) for kind in ("cpu", "cuda")}
    on_device, on_disk = device.free_bytes(), _free_on_disks(config.zero_optimization.swap_folders)
    return Capacity(
        on_device and on_device + own["cuda"],
        free_host_bytes() // neighbours + own["cpu"],
        on_disk and on_disk // neighbours,
        neighbours,
    )
