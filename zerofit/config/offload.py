"""The sections for offload."""

import os
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from zerofit.config.section import Section, Whole, any_case, hint, unmet

_CHUNKS = "update_chunk_size and prefetch_units bound the buffers."
_PIPELINED = "Reading, updating and writing always overlap."
_SECTOR, _MOST_THREADS = 4096, 1024

OffloadDevice = Annotated[Literal["none", "cpu", "nvme"], any_case("none", "cpu", "nvme")]


class Destination(Section):
    device: OffloadDevice = Field("none", description="`none`, `cpu` for host memory, or `nvme` for a disk.")
    nvme_path: str | None = Field(None, description="For `nvme`: an existing folder on a local disk.")

    @field_validator("nvme_path", mode="before")
    @classmethod
    def _path_is_text(cls, value: Any) -> Any:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @model_validator(mode="after")
    def _disk_has_a_folder(self) -> "Destination":
        if self.device == "nvme":
            self.require("nvme_path")
        return self


class OffloadConfig(Destination):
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
