"""The optimizer that a config describes. It is made of ordinary torch.optim ones."""

from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zerofit.config.optimizers import AdamParams, MatrixParams, MuonParams, OptimizerConfig, ShampooParams
from zerofit.errors import ConfigError
from zerofit.optim.adam import UncorrectedAdam
from zerofit.optim.combined import Combined
from zerofit.optim.experts import expert_biases, expert_stacks
from zerofit.optim.lamb import Lamb
from zerofit.optim.lion import Lion
from zerofit.optim.muon import Muon, MuonWithExperts
from zerofit.optim.shampoo import Shampoo


def _adamw_8bit(groups: Iterable[Any], **options: Any) -> Optimizer:
    try:
        from bitsandbytes.optim import AdamW8bit
    except ImportError:
        raise ConfigError('The optimizer "AdamW8bit" is bitsandbytes\'. Run `pip install bitsandbytes`.') from None
    optimizer: Optimizer = AdamW8bit(groups, **options)
    return optimizer


_OWN_CLASSES: dict[str, Callable[..., Optimizer]] = {"Lamb": Lamb, "Lion": Lion, "AdamW8bit": _adamw_8bit}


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

    def among(self, wanted: Container[Tensor]) -> "Groups":
        parts = (group | {"params": [p for p in group["params"] if p in wanted]} for group in self)
        return Groups(group for group in parts if group["params"])


def _adam(groups: Groups, options: dict[str, Any], *, decoupled: bool, corrects: bool = True) -> Optimizer:
    if not all(group.get("bias_correction", corrects) for group in groups):
        return UncorrectedAdam(groups, decoupled_weight_decay=decoupled, bias_correction=corrects, **options)
    if not any(parameter.is_complex() for parameter in groups.parameters()):
        options = options | {"fused": True}  # for when zerofit's own kernel is not available
    return (torch.optim.AdamW if decoupled else torch.optim.Adam)(groups, **options)


def _matching(model: nn.Module, patterns: tuple[str, ...]) -> set[Tensor]:
    named = model.named_parameters(remove_duplicate=False)
    return {parameter for name, parameter in named if any(fnmatchcase(name, pattern) for pattern in patterns)}


def _left_to_adamw(model: nn.Module, patterns: tuple[str, ...]) -> set[Tensor]:
    """Embeddings, the last matrix, which is the head, and what the patterns name."""
    tables = (module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
    head = [parameter for _, parameter in model.named_parameters(remove_duplicate=False) if parameter.dim() == 2][-1:]
    return {*tables, *head, *_matching(model, patterns)}


def _stacks_of(model: nn.Module, patterns: tuple[str, ...] | None) -> set[Tensor]:
    if patterns is None:
        return expert_stacks(model)
    for pattern in patterns:
        if not any(parameter.dim() == 3 for parameter in _matching(model, (pattern,))):
            raise ConfigError(
                f'optimizer.params.expert_parameters: "{pattern}" names no parameter with three dimensions. A pattern '
                "must match a whole name; * stands for any text."
            )
    return {parameter for parameter in _matching(model, patterns) if parameter.dim() == 3}


def _adam_beside(params: MatrixParams, groups: Groups) -> Optimizer:
    options = params.model_dump(include={"weight_decay", "betas", "eps"}) | {"lr": params.adam_rate}
    return _adam(groups, options, decoupled=not isinstance(params, MuonParams) or params.adam_w_mode)


def _for_matrices(params: MatrixParams, model: nn.Module, groups: Groups) -> Optimizer:
    parameters: set[Tensor] = set(groups.parameters())
    eligible = {p for p in parameters if p.dim() >= 2 and p.numel() and not p.is_complex()}
    eligible -= _left_to_adamw(model, params.adamw_parameters)
    make: Callable[..., Optimizer]
    if isinstance(params, MuonParams):
        options = params.model_dump(include={"weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn"})
        options["lr"] = params.lr if params.muon_lr is None else params.muon_lr
        chosen, make = {p for p in eligible if p.dim() == 2}, torch.optim.Muon
        if stacks := _stacks_of(model, params.expert_parameters) & eligible:
            biases = chosen.intersection(expert_biases(model, stacks))
            muon = Muon(groups.among(chosen | stacks), **options)
            adam = _adam_beside(params, groups.among(parameters - chosen | biases))
            return MuonWithExperts(muon, adam, stacks, biases)
    else:
        assert isinstance(params, ShampooParams)
        chosen, make, options = eligible, Shampoo, {"settings": params}
    matrices, rest = groups.among(chosen), groups.among(parameters - chosen)
    parts: list[Optimizer] = [make(matrices, **options)] if matrices else []
    if rest:
        parts.append(_adam_beside(params, rest))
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
