"""Puts a plan to work on a model whose experts have been split."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.parallel.expert.layer import ExpertLayer
from zerofit.parallel.expert.operations import Order, Weights, register
from zerofit.parallel.expert.plan import ExpertPlan, LayerPlan
from zerofit.parallel.expert.route import ExpertGroup
from zerofit.zero.hooks import WrappedMethod


class ExpertLayers:
    def __init__(
        self,
        plan: ExpertPlan,
        group: ExpertGroup,
        order: Order,
        weights_of: Callable[[str, nn.Module], Weights],
        device: torch.device,
    ) -> None:
        self._layers: list[ExpertLayer] = []
        self._exits = ExitStack()

        def stand_in(each: LayerPlan, forward: Callable[..., Any]) -> ExpertLayer:
            self._layers.append(ExpertLayer(each, group, weights_of(each.name, each.module), device, forward))
            return self._layers[-1]

        for each in plan.layers:
            self._exits.callback(WrappedMethod(each.module, "forward", functools.partial(stand_in, each)).remove)
        self.modules = {each.module for each in plan.layers}
        # So that ranks which are behind catch up, and need not be served.
        backward = [layer.in_backward for layer in reversed(self._layers)]
        register([*(layer.in_forward for layer in self._layers), *backward], order)

    def tokens_per_expert(self) -> dict[str, Tensor]:
        return {layer.plan.name: layer.tokens_per_expert.clone() for layer in self._layers}

    def remove(self) -> None:
        self._exits.close()
        self._layers.clear()
