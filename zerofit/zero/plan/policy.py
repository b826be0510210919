"""Where each kind of state lives, and in which type."""

from dataclasses import dataclass

import torch

from zerofit.device import Tier


@dataclass(frozen=True)
class Policy:
    """The stages differ only in the first three fields: stage 1 sets one, stage 2 two, and stage 3 all."""

    shard_optimizer: bool = False
    shard_gradients: bool = False
    shard_weights: bool = False
    shared_memory: bool = False
    """The ranks are CPU processes on one host, and read each other's buffers in place."""
    has_host_tier: bool = False
    """False where the device is the CPU."""
    state_tier: Tier = "device"
    """Of master weights and optimizer state. In fp32 the compute weights are the master, wherever they live."""
    weights_tier: Tier = "device"
    update_tier: Tier = "device"
    """Where the optimizer computes."""
    chunk_size: int = 1 << 22
    bf16_moments: bool = False
    compute_dtype: torch.dtype | None = None
    """None leaves each parameter its own."""
    fp32_parameters: tuple[str, ...] = ()
    """Name patterns of the exceptions to `compute_dtype`."""
    fp32_if_present: tuple[str, ...] = ()
    """More of those, which need not match anything."""
    wire_dtype: torch.dtype | None = None
    """The type in which gradients travel. None is that of the compute weights."""
    quantises_weights: bool = False
    quantises_gradients: bool = False
    prefetch: int = 1
    unsharded_units: int = 0
    """How many of the last blocks stay unsharded until the step."""
    persistence_threshold: int = 0
    """Where weights are resharded, parameters of up to this many values are not,"""
    persistence_limit: int | None = None
    """as long as together they have no more than this."""
    is_pipelined: bool = False
    reserves_pool: bool = False
    """On a GPU too, the pool is allocated once: a rank that has run out of memory must still serve the others."""

    @property
    def gradient_tier(self) -> Tier:
        return self.state_tier if self.shard_gradients else "device"

    @property
    def frees_gradients(self) -> bool:
        """Whether a step of one backward pass gives up the gradients' memory, for the next one's activations. That
        takes a GPU's caching allocator. With more passes both are needed at once."""
        return self.has_host_tier and self.gradient_tier == "device" and not (self.reserves_pool or self.is_pipelined)

    @property
    def host_tier(self) -> Tier:
        return "host" if self.has_host_tier else "device"

    @property
    def streams_update(self) -> bool:
        return self.bf16_moments or {self.state_tier, self.weights_tier} != {"device"}

    @property
    def maps_weights(self) -> bool:
        """The shards lie side by side in memory that all ranks map, so each has the full weights at no cost."""
        return self.shared_memory and self.shard_optimizer

    @property
    def reshards_weights(self) -> bool:
        """Whether a unit has its full weights only while it is in use."""
        return self.shard_weights and not self.maps_weights

    @property
    def gathers_new_weights(self) -> bool:
        """Whether each rank updates a shard of the full weights that it keeps."""
        return self.shard_optimizer and not (self.shard_weights or self.maps_weights)

    @property
    def averages_in_backward(self) -> bool:
        """Whether gradients can cross between groups beside backward. That takes the totals on the device, and for
        a moment memory that no pool has reserved. All ranks must also begin that pass together."""
        return self.gradient_tier == "device" and not (self.reserves_pool or self.is_pipelined)

    def master_dtype(self, compute: torch.dtype) -> torch.dtype:
        """Gradients accumulate in this type too."""
        return torch.promote_types(compute, torch.float32)

    def wire_dtype_for(self, compute: torch.dtype) -> torch.dtype:
        return self.wire_dtype if self.wire_dtype and compute.is_floating_point else compute
