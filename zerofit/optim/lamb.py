"""LAMB (You et al., 2020), with DeepSpeed's bounds on the trust ratio and its place for the bias correction."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


class Lamb(torch.optim.Optimizer):
    def __init__(self, params: ParamsT, **options: Any) -> None:
        """The options are the settings of `LambParams`."""
        super().__init__(params, options)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    _update(parameter, parameter.grad, self.state[parameter], group)
        return loss


def _update(weights: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights))
    state["step"] = step = int(state["step"]) + 1
    beta1, beta2 = group["betas"]
    mean = state["exp_avg"].lerp_(gradient, 1 - beta1)
    square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
    root = (square + group["eps"]).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(group["eps"])
    direction = torch.div(mean, root, out=root).add_(weights, alpha=group["weight_decay"])
    size, length = weights.norm(), direction.norm()
    trust = torch.where((size > 0) & (length > 0), (size / length).clamp(group["min_coeff"], group["max_coeff"]), 1)
    correction = (1 - beta2**step) ** 0.5 / (1 - beta1**step) if group["bias_correction"] else 1
    weights.addcmul_(direction, trust, value=-group["lr"] * correction)
