"""The optimizer that a config describes. It is made of ordinary torch.optim ones."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zerofit.config.optimizers import MatrixParams, MuonParams, OptimizerConfig, ShampooParams
from zerofit.config.section import Kind, kind_of
from zerofit.optim.combined import Combined
from zerofit.optim.lion import Lion
from zerofit.optim.shampoo import Shampoo

_CLASSES: dict[str, Callable[..., Optimizer]] = {
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "Lion": Lion,
    "Adagrad": torch.optim.Adagrad,
}


def _elementwise(name: str, parameters: list[nn.Parameter], options: dict[str, Any]) -> Optimizer:
    if name in ("Adam", "AdamW") and not any(parameter.is_complex() for parameter in parameters):
        options["fused"] = True  # for when zerofit's own kernel is not available
    return _CLASSES[name](parameters, **options)


def _left_to_adamw(model: nn.Module, patterns: tuple[str, ...]) -> set[nn.Parameter]:
    """Embeddings, the last matrix, which is the head, and what the patterns name."""
    named = list(model.named_parameters(remove_duplicate=False))
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    head = [parameter for _, parameter in named if parameter.dim() == 2][-1:]
    return {*tables, *head, *(p for name, p in named if any(fnmatchcase(name, pattern) for pattern in patterns))}  # type: ignore[arg-type]


def _for_matrices(params: MatrixParams, model: nn.Module, parameters: list[nn.Parameter]) -> Optimizer:
    excluded = _left_to_adamw(model, params.adamw_parameters)
    dimensions = range(2, 3 if isinstance(params, MuonParams) else 64)  # torch's Muon takes only matrices
    chosen = {p for p in parameters if p.dim() in dimensions and p.numel() and not p.is_complex()} - excluded
    matrices, rest = ([p for p in parameters if (p in chosen) == wanted] for wanted in (True, False))
    parts: list[Optimizer] = []
    if matrices and isinstance(params, MuonParams):
        options = params.model_dump(include={"weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn"})
        parts.append(torch.optim.Muon(matrices, params.lr if params.muon_lr is None else params.muon_lr, **options))
    if matrices and isinstance(params, ShampooParams):
        parts.append(Shampoo(matrices, params))
    if rest:
        options = params.model_dump(include={"weight_decay", "betas", "eps"})
        parts.append(
            _elementwise("AdamW", rest, {"lr": params.lr if params.adam_lr is None else params.adam_lr} | options)
        )
    return Combined(parts)


def build_optimizer(config: OptimizerConfig, model: nn.Module, parameters: list[nn.Parameter]) -> Optimizer:
    if isinstance(config.params, MatrixParams):
        return _for_matrices(config.params, model, parameters)
    settings = {name for name, field in config.params.keys().items() if kind_of(field) is Kind.SETTING}
    options = config.params.model_dump(include=settings - {"bias_correction"})
    return _elementwise("AdamW" if options.pop("adam_w_mode", False) else config.type, parameters, options)
