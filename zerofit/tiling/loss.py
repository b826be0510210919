"""The cross-entropy of a head's logits, on tiles, and on this rank's chunk where the sequence is split."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from zerofit.parallel.group import TensorGroup
from zerofit.parallel.lazy import in_full, is_unmade
from zerofit.parallel.loss import cross_entropy
from zerofit.parallel.sequence.split import Chunked
from zerofit.tiling.tiles import map_tiles, sum_tiles


class HeadLoss(NamedTuple):
    head: Callable[[Tensor], Tensor]
    size: int | None
    """None for no tiles."""
    ignore_index: int = -100
    label_smoothing: float = 0.0

    def _of_rows(self, rows: Tensor, targets: Tensor) -> Tensor:
        logits: Any = self.head(rows.unsqueeze(0))  # a head may count on a dimension for the batch
        if not self.label_smoothing:
            return cross_entropy(logits, targets.unsqueeze(0), ignore_index=self.ignore_index, reduction="none")[0]
        logits = (logits.full_tensor() if TensorGroup.of(logits) else logits)[0]
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return F.cross_entropy(
            wide, targets, ignore_index=self.ignore_index, reduction="none", label_smoothing=self.label_smoothing
        )

    def _own_part(self, hidden: Chunked, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A head's call may ask for its weights, which waits for the group. So all must run as many tiles."""
        split, chunk = hidden.how_split, hidden.chunk_of_rank
        mine, most = (-(-len(chunk) * length // (self.size or 1)) for length in (split.own, max(split.lengths)))
        if not self.size or mine == most:
            return chunk, split.cut(targets)
        more = max(split.lengths) - split.own
        return F.pad(chunk, (0, 0, 0, more)), F.pad(split.cut(targets), (0, more), value=self.ignore_index)

    def each(self, hidden: Any, targets: Tensor) -> Tensor:
        if is_unmade(hidden, Chunked):
            split = hidden.how_split
            joined: Tensor = split.join(self.each(*self._own_part(hidden, targets))[:, : split.own])
            return joined
        inputs = in_full(hidden).reshape(-1, hidden.shape[-1]), targets.reshape(-1)
        losses = map_tiles(self._of_rows, inputs, self.size) if self.size else self._of_rows(*inputs)
        return losses.view(targets.shape)

    def total(self, hidden: Any, targets: Tensor) -> Tensor:
        if is_unmade(hidden, Chunked):
            whole: Tensor = hidden.how_split.group.add_up(self.total(*self._own_part(hidden, targets)))
            return whole
        inputs = in_full(hidden).reshape(-1, hidden.shape[-1]), targets.reshape(-1)
        total = sum_tiles(self._of_rows, *inputs, self.size) if self.size else self._of_rows(*inputs).sum()
        # After a division by no tokens the gradient is infinite, and torch's own loss then passes on zeros.
        return torch.where((targets != self.ignore_index).any(), total, 0)

    def reduced(self, hidden: Tensor, targets: Tensor, reduction: str) -> Tensor:
        if reduction == "none":
            return self.each(hidden, targets)
        total = self.total(hidden, targets)
        return total / (targets != self.ignore_index).sum() if reduction == "mean" else total
