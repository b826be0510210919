"""The settings that the tuner varies. Their names are those of `autotuning.candidates` and of the trials file."""

from dataclasses import dataclass
from typing import Any

from zerofit.autotuning.activations import Load
from zerofit.config.activations import Kept
from zerofit.config.batch import BATCH_KEYS
from zerofit.config.tuning import Tiling

_PLACES = {"cpu": "host", "nvme": "disk"}
_TILED = {"loss": "tiled loss", "mlp": "tiled MLPs", "all": "tiled loss and MLPs"}


@dataclass(frozen=True)
class MeshSizes:
    tensor_size: int = 1
    sequence_size: int = 1
    expert_size: int = 1
    pipeline_stages: int = 1

    @property
    def ranks_per_batch(self) -> int:
        return self.tensor_size * self.sequence_size * self.pipeline_stages

    def __str__(self) -> str:
        return ", ".join(f"{name.replace('_', ' ')} {size}" for name, size in vars(self).items() if size > 1)


@dataclass(frozen=True)
class Sharding:
    stage: int
    offload_optimizer: str = "none"
    offload_param: str = "none"
    prefetch_units: int = 1
    shared_memory: bool = True
    shard_size: int | None = None
    """None is all data-parallel ranks."""
    unsharded_units: int = 0
    mesh: MeshSizes = MeshSizes()

    @property
    def uses_disk(self) -> bool:
        return "nvme" in (self.offload_optimizer, self.offload_param)

    @property
    def values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "mesh"} | vars(self.mesh)

    def __str__(self) -> str:
        moved = {"optimizer": self.offload_optimizer, "weights": self.offload_param}
        parts = [f"stage {self.stage}", *(f"{what} on {_PLACES[to]}" for what, to in moved.items() if to != "none")]
        parts += [f"in groups of {self.shard_size}"] * bool(self.shard_size)
        parts += [f"prefetch {self.prefetch_units}"] * (self.prefetch_units != 1)
        parts += [f"{self.unsharded_units} blocks unsharded"] * bool(self.unsharded_units)
        parts += ["no shared memory"] * (not self.shared_memory)
        return ", ".join(filter(None, [*parts, str(self.mesh)]))


@dataclass(frozen=True)
class Candidate:
    sharding: Sharding
    micro_batch: int | None
    """None where the config has no batch size."""
    accumulation: int
    recomputation: float
    keep: Kept = "none"
    offload_activations: str = "none"
    tiling: Tiling = "none"
    compile: bool = False

    @property
    def mesh(self) -> MeshSizes:
        return self.sharding.mesh

    @property
    def samples(self) -> int:
        """In one rank's step."""
        return (self.micro_batch or 1) * self.accumulation

    @property
    def load(self) -> Load:
        return Load(self.micro_batch or 1, self.keep, self.offload_activations != "none")

    @property
    def uses_disk(self) -> bool:
        return self.sharding.uses_disk or self.offload_activations == "nvme"

    @property
    def values(self) -> dict[str, Any]:
        own = {name: value for name, value in vars(self).items() if name not in ("sharding", "accumulation")}
        return self.sharding.values | own

    def batch_settings(self, batches: int) -> dict[str, int]:
        """`batches` is the number of data-parallel ranks or groups."""
        values = self.samples * batches, self.micro_batch or 1, self.accumulation
        return dict(zip(BATCH_KEYS, values, strict=True)) if self.micro_batch else {}

    def __str__(self) -> str:
        parts = [str(self.sharding)]
        parts += [f"micro-batch {self.micro_batch} x {self.accumulation}"] * bool(self.micro_batch)
        parts += [f"recompute {self.recomputation:.0%}"] * bool(self.recomputation)
        parts += [f"keep {self.keep}"] * (self.keep != "none")
        parts += [f"activations on {_PLACES.get(self.offload_activations)}"] * (self.offload_activations != "none")
        return ", ".join(filter(None, [*parts, _TILED.get(self.tiling), "compiled" * self.compile]))
