"""What is left of a traced pass: enough to give its peak for any micro-batch size and way to recompute."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zerofit.config.activations import Kept

HEAP_SIZES = (1, 2, 4, 8, 16, 64, 256)


class Load(NamedTuple):
    micro_batch: float
    keep: Kept = "none"
    offloads: bool = False

    @property
    def weights(self) -> list[float]:
        """Of a peak's bytes, in the order of its fields."""
        size = self.micro_batch
        return [1, size, size * (self.keep != "none"), size * (self.keep == "matmuls"), -size * self.offloads]


class Peak(NamedTuple):
    fixed: int
    per_sample: int
    to_come: float = 0
    """The share of the gradients that backward has not reached."""
    attention: int = 0
    matmuls: int = 0
    offloaded: int = 0
    """For each sample, what keeping each of the first two adds, and what activation offload takes away."""


@dataclass(frozen=True)
class Activations:
    """For each number of recomputed blocks, the moments of a pass that are the peak under some load."""

    whole_gradients: list[list[Peak]]
    sharded_gradients: list[list[Peak]]
    """With the gradients that wait for their unit's reduction."""
    heap: tuple[int, ...] = ()
    """On the CPU, for each of HEAP_SIZES: the peak of the tensors in malloc's heap, with all blocks recomputed."""

    def working_set(self, load: Load) -> float:
        """What is made and freed over and over, and so leaves the allocator with holes."""
        if self.heap:
            return float(np.interp(load.micro_batch, HEAP_SIZES, self.heap))
        return self.peak(load._replace(keep="none"), -1, sharded=False)

    def peak(self, load: Load, recomputed: int, *, sharded: bool, freed: int = 0) -> int:
        """Beyond the engine's state, of which `freed` bytes of gradients come only while backward runs."""
        _, size, attention, matmuls, offloaded = load.weights
        return max(
            int(each.fixed - int(freed * each.to_come) + size * each.per_sample)
            + int(attention * each.attention + matmuls * each.matmuls + offloaded * each.offloaded)
            for each in (self.sharded_gradients if sharded else self.whole_gradients)[recomputed]
        )

    def most(self, field: str) -> int:
        """For one sample, with all blocks recomputed."""
        return max(int(getattr(each, field)) for each in self.whole_gradients[-1])
