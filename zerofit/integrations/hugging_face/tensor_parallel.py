"""A pretrained model's own plan for tensor parallelism, and its loss. This module is a `PlanSource`."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zerofit.config.parallel import OLDER_STYLES, STYLES, TensorParallelConfig
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.pretrained import pretrained_parts
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.loss import split_cross_entropy
from zerofit.parallel.plan import COLUMNS, WRITE_A_PLAN, LanguageModel, modules_matching

_STAYS_WHOLE = ("replicate", "replicated")


def own_styles(model: nn.Module, section: TensorParallelConfig) -> dict[str, str]:
    modules, styles = dict(model.named_modules()), dict[str, str]()
    for prefix, part in pretrained_parts(model):
        for pattern, written in (part.tp_plan or {}).items():
            if written in _STAYS_WHOLE:
                continue
            style = OLDER_STYLES.get(written, written)
            if style not in STYLES:
                raise ConfigError(
                    f'The plan of {type(part).__name__} has the style "{style}", for {pattern}, which zerofit does '
                    f"not offer. {WRITE_A_PLAN} Modules that it leaves out stay whole."
                )
            # Their * is a layer's number, and their plans also list modules that only some configs have.
            depth = (prefix + pattern).count(".")
            styles |= {name: style for name in modules_matching(modules, prefix + pattern) if name.count(".") == depth}
        table = part.get_input_embeddings() if styles else None
        if not isinstance(table, nn.Embedding):
            continue
        split_weights = {getattr(modules[name], "weight", None) for name in styles}
        for name, module in modules.items():
            if module is table and (section.vocab_parallel_embedding or table.weight in split_weights):
                styles[name] = "embedding_rowwise"
    if not any(style in COLUMNS for style in styles.values()) and "rowwise_split_input" not in styles.values():
        raise ConfigError(f"{type(model).__name__} has no plan of its own for tensor parallelism. {WRITE_A_PLAN}")
    return styles


def _takes_split_logits(part: Any, heads: set[nn.Module]) -> bool:
    calls_it = "loss_function" in inspect.unwrap(type(part).forward).__code__.co_names
    return calls_it and part.get_output_embeddings() in heads and part.loss_function.__name__ == "ForCausalLMLoss"


def language_models(model: nn.Module, split_heads: set[nn.Module]) -> Sequence[LanguageModel]:
    return [_CausalModel(part) for _, part in pretrained_parts(model) if _takes_split_logits(part, split_heads)]


class _CausalModel:
    def __init__(self, module: Any) -> None:
        self.module = module

    def head_for_loss(self, kwargs: dict[str, Any]) -> nn.Module | None:
        trains_on_labels = self.module.training and torch.is_grad_enabled() and kwargs.get("labels") is not None
        return self.module.get_output_embeddings() if trains_on_labels else None

    def use_split_loss(self, group: TensorGroup) -> Callable[[], None]:
        usual = self.module.loss_function
        self.module.loss_function = _causal_loss(group, usual)
        return functools.partial(setattr, self.module, "loss_function", usual)


def _causal_loss(group: TensorGroup, usual: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def loss(logits: Tensor, labels: Tensor, vocab_size: int | None = None, *args: Any, **options: Any) -> Tensor:
        if not (split := group.unwrap(logits, -1)):
            # Not `vocab_size`, since in a fake pass tiled logits have the width of a rank's chunk.
            return usual(logits, labels, logits.shape[-1], *args, **options)
        chunk, axis = split
        ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignored)
        targets = targets.to(logits.device)
        count = options.get("num_items_in_batch")
        if count is None:
            count = (targets != ignored).sum()
        elif isinstance(count, Tensor):
            count = count.to(logits.device)
        return split_cross_entropy(group, chunk, axis, targets.reshape(chunk.shape[:-1]), ignored).sum() / count

    return loss
