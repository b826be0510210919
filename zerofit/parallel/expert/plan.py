"""Which modules hold a model's experts, and which of them a rank gets. It changes nothing."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit.config import Config
from zerofit.config.mesh import EXPERT_AXES, divisors
from zerofit.errors import ConfigError
from zerofit.zero.guard import Part
from zerofit.zero.hooks import parameter_names
from zerofit.zero.plan.split import Split
from zerofit.zero.plan.units import is_managed

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From hidden states (tokens, features), the experts that each token chose (tokens, k) and its weights for them, to
the weighted sum of their results (tokens, features). A number that is no expert's adds nothing."""

_INTERFACE = (
    "It needs a number `num_experts`, parameters whose first dimension has that length, and a "
    "forward(hidden_states, top_k_index, top_k_weights)."
)

splits_made: Any = WeakIdKeyDictionary()
"""The stacks that an engine has split, each with its `Split`."""


def split_of(parameter: Tensor) -> Split | None:
    """If it has only this rank's experts now. It stays so when its engine is gone."""
    return splits_made.get(parameter) if isinstance(parameter, Part) else None


def full_shape(parameter: Tensor) -> torch.Size:
    return torch.Size((split_of(parameter) or parameter).shape)


class Interface:
    """How an experts' module is called. A library may bring another, for a class of its own."""

    def fits(self, module: nn.Module) -> bool:
        return len(parameter_names(module)) == 3

    def stacks(self, module: nn.Module, count: int) -> list[Tensor]:
        """Its other parameters are shared by all its experts."""
        own = set(module.parameters(recurse=False))
        return [p for p in module.parameters() if full_shape(p)[:1] == (count,) and (p in own or p.dim() > 1)]

    def from_model(self, plan: "LayerPlan", experts: Experts, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Gives `experts` the model's call."""
        hidden, *routing = list(args) + [kwargs[name] for name in plan.argument_names[len(args) :]]
        flat = [each.reshape(-1, each.shape[-1]) for each in (hidden, *routing)]
        return experts(*flat).view(hidden.shape)

    def to_module(self, module: nn.Module, forward: Callable[..., Tensor]) -> Experts:
        return forward


class Library(Protocol):
    """What the library that a model comes from knows of its experts."""

    def interface_of(self, module: nn.Module) -> Interface | None:
        """None if it holds no experts."""


@dataclass(frozen=True)
class LayerPlan:
    name: str
    module: nn.Module
    interface: Interface
    count: int
    """Of experts, on all ranks of a group together."""
    splits: dict[Tensor, Split]

    @functools.cached_property
    def argument_names(self) -> list[str]:
        return parameter_names(self.module)


@dataclass(frozen=True)
class ExpertPlan:
    layers: list[LayerPlan] = field(default_factory=list)

    @property
    def splits(self) -> dict[Tensor, Split]:
        return {parameter: split for layer in self.layers for parameter, split in layer.splits.items()}


def _find(model: nn.Module, config: Config, library: Library) -> dict[str, Interface]:
    modules, patterns = dict(model.named_modules()), config.expert_parallel.modules
    found = {name: interface for name, module in modules.items() if (interface := library.interface_of(module))}
    if not patterns:
        if not found:
            raise ConfigError(
                f"{config.source}: expert_parallel finds no experts in {type(model).__name__}, so only a size of 1 "
                f"will do. If it has some, name each module that holds them in expert_parallel.modules. {_INTERFACE}"
            )
        return found
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ConfigError(
                f'{config.source}: expert_parallel.modules: "{pattern}" matches no module. A pattern must match a '
                "whole name; * stands for any text."
            )
    named = (name for name in modules if any(fnmatchcase(name, pattern) for pattern in patterns))
    return {name: found.get(name) or Interface() for name in named}


def _obstacle(name: str, module: nn.Module, interface: Interface) -> str | None:
    count = getattr(module, "num_experts", None)
    if name.endswith(".base_layer") or any(map(nn.utils.parametrize.is_parametrized, module.modules())):
        return "An adapter or a parametrization changes its weights. Put LoRA on layers outside the experts."
    if not all(is_managed(name, parameter) for parameter in module.parameters()):
        return "Its weights are quantised. Load them unquantised."
    if type(count) is not int or not interface.fits(module) or not interface.stacks(module, count):
        return _INTERFACE
    if any(buffer.shape[:1] == (count,) for buffer in module.buffers()):
        return "It has a buffer with an entry for each expert. Move that to the router, or make it a parameter."
    return None


def _check_parts_left(model: nn.Module, splits: dict[Tensor, Split]) -> None:
    for name, parameter in model.named_parameters():
        if (left := split_of(parameter)) and splits.get(parameter) != left:
            raise ConfigError(
                f"An earlier engine has left only this rank's experts in {name}. Set expert_parallel.size to "
                f"{left.parts} again, or build a new model and load a checkpoint."
            )


def make_expert_plan(model: nn.Module, config: Config, ranks: int, rank: int, library: Library) -> ExpertPlan:
    size, layers = config.expert_parallel.size, []
    for name, interface in _find(model, config, library).items() if size > 1 else ():
        module: Any = model.get_submodule(name)
        if why := _obstacle(name, module, interface):
            raise ConfigError(f"{config.source}: expert_parallel cannot serve {name} ({type(module).__name__}). {why}")
        stacks = interface.stacks(module, module.num_experts)
        splits = {each: Split(tuple(full_shape(each)), 0, size, rank % size, axes=EXPERT_AXES) for each in stacks}
        layers.append(LayerPlan(name, module, interface, module.num_experts, splits))
    counts = {f"the {layer.count} experts of {layer.name}": layer.count for layer in layers}
    counts[f"the {ranks} ranks"] = ranks
    for what in (what for what, count in counts.items() if count % size):
        raise ConfigError(
            f"{config.source}: expert_parallel.size ({size}) does not divide {what}. For this model on {ranks} ranks, "
            f"use one of {divisors(math.gcd(*counts.values()))}."
        )
    plan = ExpertPlan(layers)
    _check_parts_left(model, plan.splits)
    return plan
