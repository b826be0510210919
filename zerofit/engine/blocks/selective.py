"""Selective recomputation: which operators' results a recomputed block keeps."""

import functools
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.config.activations import Kept
from zerofit.engine.notices import say_once
from zerofit.errors import ZerofitError
from zerofit.parallel.expert.local import is_running_experts
from zerofit.tiling.tiles import is_in_tile

_ATTENTION = r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*|_?flash_attn\w*_(forward|fwd)"
_PATTERNS = {"attention": _ATTENTION, "matmuls": rf"{_ATTENTION}|mm|addmm|_scaled_mm|_grouped_mm"}
_Results = defaultdict[Any, deque[Any]]
"""By operator, in the order of the calls."""


@functools.cache
def _matches(kept: Kept, operation: Any) -> bool:
    name = getattr(operation, "__name__", "").partition(".")[0]
    return (
        bool(re.fullmatch(_PATTERNS[kept], name))
        and "backward" not in name
        and torch_internals.allocates_outputs(operation)
    )


def is_kept(kept: Kept, operation: Any, args: Any, kwargs: Any) -> bool:
    runs_by_itself_again = is_in_tile() or is_running_experts()
    # To leave out one that draws random numbers would shift those of all later ones.
    return _matches(kept, operation) and not runs_by_itself_again and not _has_dropout(operation, args, kwargs)


class _Pass(torch_internals.TorchDispatchMode):
    """Not torch's selective checkpointing, which wants the very same operators in both passes: gathers and tiles
    differ."""

    supports_higher_order_operators = True

    def __init__(self, block: nn.Module, kept: Kept, results: _Results) -> None:
        super().__init__()
        self._block, self._kept, self._results = block, kept, results

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


class _Keeping(_Pass):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if not is_kept(self._kept, operation, args, kwargs or {}):
            return result
        self._results[operation].append(torch_internals.tree_map_only(Tensor, Tensor.detach, result))
        # A kernel such as Liger's, or a compiled graph, may write to the result without a trace.
        return _copy(result) if isinstance(result, Tensor) else type(result)([_copy(result[0]), *result[1:]])

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if not (kind or any(_matches("attention", operation) for operation in self._results)):
            _warn_if_it_attends(self._block)


class _Reusing(_Pass):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_kept(self._kept, operation, args, kwargs or {}):
            return operation(*args, **(kwargs or {}))
        if not self._results[operation]:
            raise ZerofitError(
                f"{type(self._block).__name__} called {operation} more often when it was recomputed than the first "
                'time, so its kept results do not line up. Set activation_checkpointing.keep to "none".'
            )
        return self._results[operation].popleft()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride()).copy_(tensor)


def _has_dropout(operation: Any, args: Any, kwargs: Any) -> bool:
    return bool(torch_internals.arguments_by_name(operation, args, kwargs).get("dropout_p"))


def _warn_if_it_attends(block: nn.Module) -> None:
    if any("Attention" in type(module).__name__ for module in block.modules()):
        say_once(
            f"activation_checkpointing.keep cannot keep the attention of {type(block).__name__}, which is not a fused "
            "kernel, or has dropout. It is computed again."
        )


def contexts_of_passes(block: nn.Module, kept: Kept) -> Iterator[AbstractContextManager[Any]]:
    """One for each pass of a call. The kept results serve the second, and any later one computes everything."""
    if kept != "none":
        results: _Results = defaultdict(deque)
        yield _Keeping(block, kept, results)
        yield _Reusing(block, kept, results)
    while True:
        yield nullcontext()
