"""The sections for offload and for recomputation."""

import math
import os
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from zerofit.config.section import BadKey, Real, Section, Whole, any_case, hint, unmet

_CHUNKS = "update_chunk_size and prefetch_units bound the buffers."
_PIPELINED = "Reading, updating and writing always overlap."
_SECTOR, _MOST_THREADS = 4096, 1024
_WHOLE_BLOCKS = "Whole blocks are recomputed, with torch.utils.checkpoint."

OffloadDevice = Annotated[Literal["none", "cpu", "nvme"], any_case("none", "cpu", "nvme")]


class OffloadConfig(Section):
    device: OffloadDevice = Field("none", description="`none`, `cpu` for host memory, or `nvme` for a disk.")
    nvme_path: str | None = Field(None, description="For `nvme`: an existing folder on a local disk.")
    pin_memory: bool = Field(True, description="Page-lock host buffers. False in either section turns it off for both.")
    buffer_count: Any = hint(_CHUNKS)
    buffer_size: Any = hint(_CHUNKS)
    max_in_cpu: Any = hint(_CHUNKS)
    pipeline_read: Any = hint(_PIPELINED)
    pipeline_write: Any = hint(_PIPELINED)
    fast_init: Any = hint("State is made in the first step.")
    super_offload: Any = hint(_PIPELINED)
    cpuadam_cores_perc: Any = hint("OMP_NUM_THREADS sets the threads of the update.")
    ratio: Any = unmet("All of the state is offloaded, or none.", harmless=1)

    @field_validator("nvme_path", mode="before")
    @classmethod
    def _path_is_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _disk_has_a_folder(self) -> "OffloadConfig":
        if self.device == "nvme":
            self.require("nvme_path")
        return self


class AioConfig(Section):
    block_size: Whole = Field(
        1 << 20, description="Bytes in one read or write of a swap file. Direct I/O rounds it up to a multiple of 4096."
    )
    queue_depth: Whole = Field(8, description="Reads and writes under way at once, each on a thread; 1024 at most.")
    thread_count: Any = hint("queue_depth is the number of threads.")
    intra_op_parallelism: Any = hint("queue_depth is the number of threads.")
    single_submit: Any = hint(_PIPELINED)
    overlap_events: Any = hint(_PIPELINED)
    use_gds: Any = unmet("Swap files go through host memory.")

    @field_validator("block_size")
    @classmethod
    def _whole_sectors(cls, size: int) -> int:
        return max(1, -(-size // _SECTOR)) * _SECTOR

    @field_validator("queue_depth")
    @classmethod
    def _bounded(cls, depth: int) -> int:
        return min(max(depth, 1), _MOST_THREADS)


class RecomputationConfig(Section):
    enabled: bool = Field(False, description="Drop a block's activations, and compute them again in backward.")
    fraction: Real = Field(1.0, le=1, description="The share of the blocks, from the first, that this applies to.")
    partition_activations: Any = hint(_WHOLE_BLOCKS)
    cpu_checkpointing: Any = hint(_WHOLE_BLOCKS)
    contiguous_memory_optimization: Any = hint(_WHOLE_BLOCKS)
    number_checkpoints: Any = hint(_WHOLE_BLOCKS)
    synchronize_checkpoint_boundary: Any = hint(_WHOLE_BLOCKS)
    profile: Any = hint(_WHOLE_BLOCKS)

    @model_validator(mode="after")
    def _fraction_is_used(self) -> "RecomputationConfig":
        if self.fraction < 1 and not {"enabled"} & {*self.model_fields_set, *self.unfilled}:
            raise BadKey("fraction", self.fraction, 'Add "enabled": true beside it.')
        return self


def count_recomputed(fraction: float, blocks: int) -> int:
    return math.ceil(fraction * blocks - 1e-9)
