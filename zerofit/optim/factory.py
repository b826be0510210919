"""The optimizer that a config describes. It is made of ordinary torch.optim ones."""

from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zerofit.config.optimizers import AdamParams, MatrixParams, MuonParams, OptimizerConfig, ShampooParams
from zerofit.optim.adam import UncorrectedAdam
from zerofit.optim.combined import Combined
from zerofit.optim.lamb import Lamb
from zerofit.optim.lion import Lion
from zerofit.optim.shampoo import Shampoo

_OWN_CLASSES: dict[str, Callable[..., Optimizer]] = {"Lamb": Lamb, "Lion": Lion}


class Groups(list[dict[str, Any]]):
    """Parameter groups for the config's optimizer. A group's own options beat the config's."""

    @classmethod
    def of(cls, given: Iterable[Any]) -> "Groups":
        """From what a torch optimizer takes."""
        items = list(given)
        groups = cls(items if items and isinstance(items[0], dict) else [{"params": items}])
        for group in groups:
            group["params"] = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        return groups

    def parameters(self) -> list[nn.Parameter]:
        return [parameter for group in self for parameter in group["params"]]

    def among(self, wanted: Container[nn.Parameter]) -> "Groups":
        parts = (group | {"params": [p for p in group["params"] if p in wanted]} for group in self)
        return Groups(group for group in parts if group["params"])


def _adam(groups: Groups, options: dict[str, Any], *, decoupled: bool, corrects: bool = True) -> Optimizer:
    if not all(group.get("bias_correction", corrects) for group in groups):
        return UncorrectedAdam(groups, decoupled_weight_decay=decoupled, bias_correction=corrects, **options)
    if not any(parameter.is_complex() for parameter in groups.parameters()):
        options = options | {"fused": True}  # for when zerofit's own kernel is not available
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(groups, **options)


def _left_to_adamw(model: nn.Module, patterns: tuple[str, ...]) -> set[nn.Parameter]:
    """Embeddings, the last matrix, which is the head, and what the patterns name."""
    named = list(model.named_parameters(remove_duplicate=False))
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    head = [parameter for _, parameter in named if parameter.dim() == 2][-1:]
    return {*tables, *head, *(p for name, p in named if any(fnmatchcase(name, pattern) for pattern in patterns))}  # type: ignore[arg-type]


def _for_matrices(params: MatrixParams, model: nn.Module, groups: Groups) -> Optimizer:
    parameters, excluded = groups.parameters(), _left_to_adamw(model, params.adamw_parameters)
    dimensions = range(2, 3 if isinstance(params, MuonParams) else 64)  # torch's Muon takes only matrices
    chosen = {p for p in parameters if p.dim() in dimensions and p.numel() and not p.is_complex()} - excluded
    matrices, rest = groups.among(chosen), groups.among(set(parameters) - chosen)
    parts: list[Optimizer] = []
    if matrices and isinstance(params, MuonParams):
        options = params.model_dump(include={"weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn"})
        parts.append(torch.optim.Muon(matrices, params.lr if params.muon_lr is None else params.muon_lr, **options))
    if matrices and isinstance(params, ShampooParams):
        parts.append(Shampoo(matrices, params))
    if rest:
        options = params.model_dump(include={"weight_decay", "betas", "eps"})
        parts.append(_adam(rest, {"lr": params.adam_rate} | options, decoupled=getattr(params, "adam_w_mode", True)))
    return Combined(parts)


def build_optimizer(config: OptimizerConfig, model: nn.Module, parameters: Iterable[Any]) -> Optimizer:
    """Over parameters, or groups of them."""
    groups, params = Groups.of(parameters), config.params
    if isinstance(params, MatrixParams):
        return _for_matrices(params, model, groups)
    if isinstance(params, AdamParams):
        options = params.model_dump(include={"lr", "weight_decay", "betas", "eps", "amsgrad", "maximize"})
        decoupled = params.adam_w_mode or config.type == "AdamW"
        return _adam(groups, options, decoupled=decoupled, corrects=params.bias_correction)
    return (_OWN_CLASSES.get(config.type) or getattr(torch.optim, config.type))(groups, **params.settings())
