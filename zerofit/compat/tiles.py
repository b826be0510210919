"""DeepSpeed's tiled functions, for code that patches them into a model. The weights are found without their list."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.tiling import tiled
from zerofit.tiling.tiles import sum_tiles


def _tile_size(x: Tensor, shards: int) -> int:
    return max(1, -(-x.shape[:-1].numel() // shards))


class TiledMLP:
    @staticmethod
    def apply(fn: Callable[..., Tensor], self: Any, x: Tensor, shards: int, compute_params: Any = None) -> Tensor:
        return tiled(functools.partial(fn, self), x, tile_size=_tile_size(x, shards))


class TiledFusedLogitsLoss:
    @staticmethod
    def apply(
        fn: Callable[..., Tensor],
        self: Any,
        x: Tensor,
        y: Tensor,
        mask: Tensor | None,
        shards: int,
        compute_params: Any,
        output_reduction: str,
    ) -> Tensor:
        """`fn` gives one number for a tile, and the reduction is over the tiles."""
        if output_reduction not in ("mean", "sum"):
            raise ZerofitError(f'output_reduction is {output_reduction!r}. Use "mean" or "sum".')
        others = [each.flatten(0, 1) for each in (y, mask) if each is not None]

        def of_tile(rows: Tensor, places: Tensor) -> Tensor:
            loss = fn(self, rows, *(each[places] for each in others))
            return torch.cat([loss.reshape(1), loss.new_zeros(len(rows) - 1)])

        rows, size = x.flatten(0, 1), -(-x.shape[:2].numel() // shards)
        total = sum_tiles(of_tile, rows, torch.arange(len(rows), device=x.device), size)
        return total / -(-len(rows) // size) if output_reduction == "mean" else total
