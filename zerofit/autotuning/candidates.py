"""The settings that the tuner varies, and how they are read from a config and written into one."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from zerofit.config import Config
from zerofit.config.batch import BATCH_KEYS
from zerofit.config.loading import settings_of
from zerofit.config.zero import lowest_stage

_DEVICES = ("none", "cpu", "nvme")
TUNED_KEYS = (*BATCH_KEYS, "zero_optimization", "activation_checkpointing", "communication")
_PLACES = {"cpu": "host", "nvme": "disk"}


@dataclass(frozen=True)
class Sharding:
    stage: int
    offload_optimizer: str = "none"
    offload_param: str = "none"
    prefetch_units: int = 1
    shared_memory: bool = True
    shard_size: int | None = None
    """None is all data-parallel ranks."""

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.offload_optimizer, self.offload_param)

    def __str__(self) -> str:
        moved = {"optimizer": self.offload_optimizer, "weights": self.offload_param}
        parts = [f"stage {self.stage}", *(f"{what} on {_PLACES[to]}" for what, to in moved.items() if to != "none")]
        parts += [f"in groups of {self.shard_size}"] * bool(self.shard_size)
        parts += [f"prefetch {self.prefetch_units}"] * (self.prefetch_units != 1)
        return ", ".join(parts + ["no shared memory"] * (not self.shared_memory))


@dataclass(frozen=True)
class Candidate:
    sharding: Sharding
    micro_batch: int | None
    """None where the config has no batch size."""
    accumulation: int
    recomputation: float

    @property
    def samples(self) -> int:
        """In one rank's step."""
        return (self.micro_batch or 1) * self.accumulation

    def batch_settings(self, ranks: int) -> dict[str, int]:
        values = self.samples * ranks, self.micro_batch or 1, self.accumulation
        return dict(zip(BATCH_KEYS, values, strict=True)) if self.micro_batch else {}

    def __str__(self) -> str:
        parts = [
            str(self.sharding),
            *[f"micro-batch {self.micro_batch} x {self.accumulation}"] * bool(self.micro_batch),
        ]
        return ", ".join(parts + [f"recompute {self.recomputation:.0%}"] * bool(self.recomputation))


def all_shardings(prefetches: Iterable[int], shard_sizes: Iterable[int | None] = (None,)) -> Iterator[Sharding]:
    """The simpler ones first."""
    for size, optimizer, weights, shared, stage, prefetch in itertools.product(
        dict.fromkeys(shard_sizes), _DEVICES, _DEVICES, (True, False), range(4), dict.fromkeys(prefetches)
    ):
        if stage >= lowest_stage(optimizer, weights):
            yield Sharding(stage, optimizer, weights, prefetch, shared, size)


def candidate_in(config: Config, ranks: int, ranks_per_host: int | None = None) -> Candidate:
    zero, sizes, recomputes = config.zero_optimization, config.batch_sizes(ranks), config.activation_checkpointing
    offload = zero.optimizer_offload.device, zero.offload_param.device
    shape = config.mesh_shape(ranks, ranks_per_host)
    shard_size = shape.shard if shape.shard < shape.data_parallel else None
    sharding = Sharding(zero.stage, *offload, zero.prefetch_units, config.communication.shared_memory, shard_size)
    return Candidate(sharding, sizes.micro, sizes.accumulation, recomputes.fraction * recomputes.enabled)


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    parent[key] = parent.get(key) or {}
    return parent[key]


def _set(parent: dict[str, Any], name: str, key: str, value: Any, default: Any) -> None:
    """A default that the user did not write stays unwritten."""
    if value != default or key in (parent.get(name) or {}):
        _section(parent, name)[key] = value


def with_sharding(base: Config, sharding: Sharding, swap_folder: str) -> dict[str, Any]:
    settings = copy.deepcopy(settings_of(base))
    zero = _section(settings, "zero_optimization")
    zero["stage"] = sharding.stage
    zero.pop("cpu_offload", None)
    zero.pop("shard_size", None)
    _set(settings, "zero_optimization", "shard_size", sharding.shard_size, None)
    for name in ("offload_optimizer", "offload_param"):
        _set(zero, name, "device", getattr(sharding, name), "none")
        if getattr(sharding, name) == "nvme":
            zero[name]["nvme_path"] = swap_folder
    _set(settings, "zero_optimization", "prefetch_units", sharding.prefetch_units, 1)
    _set(settings, "communication", "shared_memory", sharding.shared_memory, True)
    return settings


def with_candidate(base: Config, candidate: Candidate, ranks: int, swap_folder: str) -> dict[str, Any]:
    settings = with_sharding(base, candidate.sharding, swap_folder) | candidate.batch_settings(ranks)
    if base.splits_batches:  # the script's loader gives whole shares, and the accumulation is where splitting starts
        settings["train_micro_batch_size_per_gpu"] = "auto"
    _set(settings, "activation_checkpointing", "enabled", candidate.recomputation > 0, False)
    _set(settings, "activation_checkpointing", "fraction", candidate.recomputation or 1.0, 1.0)
    settings.pop("autotuning", None)
    return settings
