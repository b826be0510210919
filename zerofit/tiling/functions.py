"""The public functions."""

from collections.abc import Callable
from typing import Literal

from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.parallel.lazy import in_full
from zerofit.tiling import sizes
from zerofit.tiling.loss import HeadLoss
from zerofit.tiling.tiles import map_tiles

_USUAL_VOCABULARY = 1 << 17


def _check_size(tile_size: int | None) -> None:
    if tile_size is not None and (type(tile_size) is not int or tile_size < 1):
        raise ZerofitError(f"tile_size is {tile_size!r}. Give a number of tokens, or None to have one chosen.")


def _check_rows(hidden: Tensor, other: Tensor, leading: tuple[int, ...]) -> None:
    if not isinstance(hidden, Tensor) or not isinstance(other, Tensor):
        raise ZerofitError("Only tensors can be tiled. Bind other arguments to the function, as with a lambda.")
    if hidden.dim() < 2 or leading != hidden.shape[:-1]:
        raise ZerofitError(
            f"Tiling needs hidden states of shape (..., features), and the same leading shape in the other tensors, "
            f"but got {tuple(hidden.shape)} and {tuple(other.shape)}."
        )


def tiled(function: Callable[..., Tensor], hidden: Tensor, *others: Tensor, tile_size: int | None = None) -> Tensor:
    """`function(hidden, *others)`, for a function or a module that treats each token alone.

    Args:
        hidden: Of shape (..., features). The function gets tiles with as many dimensions.
        others: Tensors whose shapes begin with those same dimensions.
        tile_size: Tokens in a tile; by default from the number of features.
    """
    _check_size(tile_size)
    for other in (hidden, *others):
        _check_rows(hidden, other, getattr(other, "shape", ())[: getattr(hidden, "ndim", 0) - 1])
    leading = hidden.shape[:-1]
    ones = (None,) * (len(leading) - 1)

    def of_rows(*rows: Tensor) -> Tensor:
        output = function(*(each[ones] for each in rows))
        return output.flatten(0, len(ones)) if isinstance(output, Tensor) and output.dim() > len(ones) else output

    inputs = [in_full(each).flatten(0, len(ones)) for each in (hidden, *others)]
    return map_tiles(of_rows, inputs, tile_size or sizes.of_mlp(hidden.shape[-1])).unflatten(0, leading)


def cross_entropy(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    tile_size: int | None = None,
) -> Tensor:
    """The cross-entropy of `head(hidden)`, in fp32, without holding those logits. The targets are not shifted.

    Args:
        head: A module or a function from (1, tokens, features) to logits, with any scaling or capping of them.
        hidden: Of shape (..., features).
        targets: Of shape (...).
    """
    _check_size(tile_size)
    _check_rows(hidden, targets, getattr(targets, "shape", ()))
    if reduction not in ("mean", "sum", "none"):
        raise ZerofitError(f'reduction is {reduction!r}. Use "mean", "sum" or "none".')
    size = tile_size or sizes.of_loss(hidden.shape[-1], getattr(head, "out_features", _USUAL_VOCABULARY))
    return HeadLoss(head, size, ignore_index).reduced(hidden, targets, reduction)


def log_probs(
    head: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    *,
    ignore_index: int = -100,
    tile_size: int | None = None,
) -> Tensor:
    """The log-probability of each target, and 0 for an ignored one. The arguments are those of `cross_entropy`."""
    return -cross_entropy(head, hidden, targets, ignore_index=ignore_index, reduction="none", tile_size=tile_size)
