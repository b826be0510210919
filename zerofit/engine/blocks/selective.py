"""Selective recomputation: which operators' results a recomputed block keeps, in torch's own cache."""

import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from zerofit import torch_internals
from zerofit.config.activations import Kept
from zerofit.tiling.tiles import is_in_tile

_ATTENTION = r"_scaled_dot_product_(flash|efficient|cudnn|fused)_attention\w*|_?flash_attn\w*_(forward|fwd)"
_PATTERNS = {"attention": _ATTENTION, "matmuls": rf"{_ATTENTION}|mm|addmm|_scaled_mm|_grouped_mm"}


@functools.cache
def _matches(kept: Kept, operation: Any) -> bool:
    name = getattr(operation, "__name__", "").partition(".")[0]
    return bool(re.fullmatch(_PATTERNS[kept], name)) and "backward" not in name


class _OnlyKept(torch_internals.TorchDispatchMode):
    """torch's cache wants both passes to run the very same operators, which gathers and tiles do not. So it sees only
    those that it keeps."""

    supports_higher_order_operators = True

    def __init__(self, kept: Kept, cache: Any, *, reads: bool) -> None:
        super().__init__()
        self._kept, self._cache, self._reads = kept, cache, reads

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # To leave out one that draws random numbers would shift those of all later ones.
        if not _matches(self._kept, operation) or is_in_tile() or _has_dropout(operation, args, kwargs):
            return operation(*args, **kwargs)
        try:
            return self._cache.__torch_dispatch__(operation, types, args, kwargs)
        except RuntimeError:
            if not self._reads:
                raise
        return operation(*args, **kwargs)  # the block has since changed the result in place


def _has_dropout(operation: Any, args: Any, kwargs: Any) -> bool:
    return bool(torch_internals.arguments_by_name(operation, args, kwargs).get("dropout_p"))


def contexts_of_passes(kept: Kept) -> Iterator[AbstractContextManager[Any]]:
    """One for each pass of a call. The cache serves the second, and any later one computes everything."""
    if kept != "none":
        writer, reader = create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy.MUST_SAVE)
        yield _OnlyKept(kept, writer, reads=False)
        yield _OnlyKept(kept, reader, reads=True)
    while True:
        yield nullcontext()
