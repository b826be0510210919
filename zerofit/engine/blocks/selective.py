"""Selective recomputation: which operators' results a recomputed block keeps, in torch's own cache."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from zerofit import torch_internals
from zerofit.config.activations import Kept
from zerofit.engine.notices import say_once
from zerofit.parallel.expert.local import is_running_experts
from zerofit.tiling.tiles import is_in_tile

_ATTENTION = r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*|_?flash_attn\w*_(forward|fwd)"
_PATTERNS = {"attention": _ATTENTION, "matmuls": rf"{_ATTENTION}|mm|addmm|_scaled_mm|_grouped_mm"}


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


class _OnlyKept(torch_internals.TorchDispatchMode):
    """torch's cache wants both passes to run the very same operators, which gathers and tiles do not. So it sees only
    those that it keeps."""

    supports_higher_order_operators = True

    def __init__(self, kept: Kept, cache: Any, without_attention: Callable[[], None] | None) -> None:
        """`without_attention` hears of a first pass that kept none. It is None for the second."""
        super().__init__()
        self._kept, self._cache, self._without_attention = kept, cache, without_attention
        self.has_attention = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_kept(self._kept, operation, args, kwargs):
            return operation(*args, **kwargs)
        result = self._cache.__torch_dispatch__(operation, types, args, kwargs)
        self.has_attention |= _matches("attention", operation)
        if not self._without_attention:
            return result
        # A kernel such as Liger's, or a compiled graph, may write to the result without a trace.
        return _copy(result) if isinstance(result, Tensor) else type(result)([_copy(result[0]), *result[1:]])

    def __exit__(self, kind: Any, *rest: Any) -> None:
        super().__exit__(kind, *rest)
        if self._without_attention and not (kind or self.has_attention):
            self._without_attention()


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
    """One for each pass of a call. The cache serves the second, and any later one computes everything."""
    if kept != "none":
        writer, reader = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        yield _OnlyKept(kept, writer, functools.partial(_warn_if_it_attends, block))
        yield _OnlyKept(kept, reader, None)
    while True:
        yield nullcontext()
