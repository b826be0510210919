"""Where each kind of state lives, and in which type."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Policy:
    shard_optimizer: bool = False
    shard_gradients: bool = False
    shard_weights: bool = False
    compute_dtype: torch.dtype | None = None
    """None leaves each parameter its own."""
    wire_dtype: torch.dtype | None = None
    """The type in which gradients travel. None is that of the compute weights."""
    prefetch: int = 1

    def master_dtype(self, compute: torch.dtype) -> torch.dtype:
        """Gradients accumulate in this type too."""
        return torch.promote_types(compute, torch.float32)

    def wire_dtype_for(self, compute: torch.dtype) -> torch.dtype:
        return self.wire_dtype if self.wire_dtype and compute.is_floating_point else compute
