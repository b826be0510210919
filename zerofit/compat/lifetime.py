"""A model keeps its engine alive, since at stage 3 that has its weights."""

from typing import Any

from torch import nn

from zerofit.compat.comm import held_world
from zerofit.compat.parameters import all_experts, is_zero_param, state_with, unmark
from zerofit.device import CPU
from zerofit.low_precision import packed
from zerofit.parallel.expert.plan import split_of
from zerofit.zero.guard import take_part_guard_off
from zerofit.zero.registry import Registry

_ATTRIBUTE = "_zerofit_engine"


class _Keeper:
    """Lies among a model's attributes. A copy or a pickle of the model gets none."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def keep(engine: Any) -> None:
    vars(engine.module)[_ATTRIBUTE] = _Keeper(engine)


def end_engines_of(model: nn.Module) -> None:
    for keeper in [vars(module).get(_ATTRIBUTE) for module in model.modules()]:
        if isinstance(keeper, _Keeper):
            keeper.engine.destroy()


def take_to_host(model: nn.Module) -> nn.Module:
    """Makes it an ordinary model again. If it is in an engine or in shards, call this on every rank."""
    stacks = [each for each in model.parameters() if split_of(each) and not is_zero_param(each)]
    experts = {stack: all_experts(stack, CPU) for stack in stacks if state_with(stack)}
    end_engines_of(model)
    for stack, values in experts.items():
        take_part_guard_off(stack)
        stack.data = values
    if sharded := list(filter(is_zero_param, model.parameters())):
        init_shards = Registry.of(held_world()).init_shards
        init_shards.rendezvous("taking a model out of its shards")
        for parameter in sharded:  # one at a time, since the device may not hold them all
            parts = init_shards.among([parameter])
            init_shards.hand_over([*parts, parameter])
            for part in parts:
                part.data = part.data.cpu()
            packed.follow_parts(parameter, CPU)
            unmark(parameter)
    return model.cpu()
