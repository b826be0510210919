"""DeepSpeed's classes for sequence parallelism. With them the loader splits each batch, and not the engine."""

from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from zerofit.compat import sequence_groups
from zerofit.compat.comm import init_distributed
from zerofit.errors import ZerofitError

_IGNORED = -100


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> ModuleType | None:
        """Gives the `mpu` for `deepspeed.initialize`, which does the rest. The model keeps its own attention function,
        and a batch may have any shape."""
        if sequence_parallel_size == 1:
            return None
        init_distributed()
        sequence_groups.initialize_sequence_parallel(sequence_parallel_size)
        sequence_groups.splits_in_eval = not disable_in_eval
        return sequence_groups


class _Identity:
    def __getitem__(self, chunk: Any) -> Any:
        return chunk

    __getitems__ = __getitem__


class UlyssesSPDataLoaderAdapter:
    """The ranks of a group go through each other's batches in turn, and each gets its chunk with `shift_labels`."""

    def __init__(self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl, self.sp_rank, self.sp_group, self.sp_world_size = dl, sp_rank, sp_group, sp_world_size
        self.device = device
        self._epoch: Iterator[dict[str, Any]] | None = None
        # To resume, Accelerate builds a loader from these that skips some batches. Here an "index" is the chunk itself.
        self.batch_sampler, self.sampler, self.dataset = self, None, _Identity()
        self.collate_fn, self.prefetch_factor = self.dataset.__getitem__, None

    def __len__(self) -> int:
        return len(self.dl) * self.sp_world_size

    def set_epoch(self, epoch: int) -> None:
        for each in (self.dl, getattr(getattr(self.dl, "batch_sampler", None), "batch_sampler", None)):
            if each is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)

    def __next__(self) -> dict[str, Any]:
        self._epoch = self._epoch or iter(self)
        try:
            return next(self._epoch)
        except StopIteration:
            self._epoch = None
            raise

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for batch in self.dl:
            if not isinstance(batch, Mapping) or not {"input_ids", "labels"} <= batch.keys():
                raise ZerofitError("Sequence parallelism needs batches that are dicts with `input_ids` and `labels`.")
            batches: list[Any] = [None] * self.sp_world_size
            mine = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in batch.items()}
            dist.all_gather_object(batches, mine, group=self.sp_group)
            yield from map(self._chunk_of, batches)

    def _chunk_of(self, batch: dict[str, Any]) -> dict[str, Any]:
        shape = batch["input_ids"].shape
        if shape[1] < self.sp_world_size:
            raise ZerofitError(f"{shape[1]} tokens cannot be split over {self.sp_world_size} ranks. Pad the batch.")
        batch["shift_labels"] = F.pad(batch.pop("labels")[..., 1:], (0, 1), value=_IGNORED)
        for key, value in batch.items():
            if isinstance(value, Tensor) and value.shape[:2] == shape:
                batch[key] = torch.tensor_split(value, self.sp_world_size, 1)[self.sp_rank].contiguous()
        return batch
