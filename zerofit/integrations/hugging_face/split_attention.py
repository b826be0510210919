"""The attention function of a model whose sequences are split. It swaps tokens for heads around the model's own."""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.parallel.sequence.heads import Heads
from zerofit.parallel.sequence.split import Split

KEYWORD = "zerofit_sequence"
"""A block gets a `Whole` under this name, and passes it on. So its recomputation needs no state."""


class Whole(NamedTuple):
    """What attention must know of the sequence that it has a chunk of."""

    split: Split
    position_ids: Tensor | None


class _Overlay:
    """An object with some attributes replaced."""

    def __init__(self, under: Any, **replaced: Any) -> None:
        vars(self).update(replaced, under=under)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["under"], name)

    def __reduce_ex__(self, _protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle of the model is an ordinary one."""
        return operator.getitem, ([self.under], 0)


def _registry() -> Any:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS


class SplitAttention:
    """Only this module's config names the new function, so the model goes on making masks for its own."""

    def __init__(self, module: Any, is_splitting: Callable[[], bool]) -> None:
        self._module, self._config = module, module.config
        name = f"{KEYWORD}_{module.config._attn_implementation}".replace("/", "_")  # models look for "flash" in it
        _registry().register(name, _attend)
        module.config = _Overlay(module.config, _attn_implementation=name, is_splitting=is_splitting)

    def remove(self) -> None:
        self._module.config = self._config


def _own_function(module: Any) -> Any:
    eager = inspect.unwrap(type(module).forward).__globals__.get("eager_attention_forward")
    return _registry().get(module.config.under._attn_implementation, eager)


@torch.compiler.disable
def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    function, whole = _own_function(module), kwargs.pop(KEYWORD, None)
    replaced: dict[str, Any] = {"config": module.config.under}
    if whole is None and not module.config.is_splitting():
        return function(_Overlay(module, **replaced), query, key, value, *args, **kwargs)
    if whole is None or query.shape[2] != whole.split.own or key.shape[2] != whole.split.own:
        raise ZerofitError(
            f"sequence_parallel_size cannot serve {type(module).__name__}, whose block does not pass its keywords on, "
            "or whose keys are not those of its tokens. Set it to 1."
        )
    heads = Heads(whole.split, query.shape[1], key.shape[1])
    mine = slice(heads.mine.start, heads.mine.stop)
    replaced["num_key_value_groups"] = heads.queries_per_key
    if kwargs.get("s_aux") is not None:  # a sink for each head, which the eager function reads from the module
        kwargs["s_aux"] = replaced["sinks"] = kwargs["s_aux"][mine]
    if kwargs.get("position_ids") is not None:  # by them, flash attention tells packed samples apart
        kwargs["position_ids"] = whole.position_ids
    swapped = heads.queries(query), heads.keys(key), heads.keys(value)
    attended, _ = function(_Overlay(module, **replaced), *swapped, *args, **kwargs)
    return heads.output(attended), None
