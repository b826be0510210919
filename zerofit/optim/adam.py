"""Adam without the bias correction, as BERT was trained. torch.optim has no switch for that."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from zerofit.errors import ConfigError


class UncorrectedAdam(torch.optim.Optimizer):
    """It has torch.optim.Adam's options and state, and `bias_correction`, which each group may set."""

    def __init__(self, params: ParamsT, **options: Any) -> None:
        super().__init__(params, options)
        if any(group.get("amsgrad") or group.get("maximize") for group in self.param_groups):
            raise ConfigError("amsgrad and maximize need bias_correction in every parameter group. Turn it on.")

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
        state["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
        state.update(exp_avg=torch.zeros_like(weights), exp_avg_sq=torch.zeros_like(weights))
    step, (beta1, beta2), lr = float(state["step"].add_(1)), group["betas"], float(group["lr"])
    if group["decoupled_weight_decay"]:
        weights.mul_(1 - lr * group["weight_decay"])
    else:
        gradient = gradient.add(weights, alpha=group["weight_decay"])
    # As in torch, a complex number's two parts each have moments of their own.
    tensors = weights, gradient, state["exp_avg"], state["exp_avg_sq"]
    weights, gradient, mean, square = map(torch.view_as_real, tensors) if weights.is_complex() else tensors
    mean.lerp_(gradient, 1 - beta1)
    root = square.lerp_(gradient.square(), 1 - beta2).sqrt()
    if group["bias_correction"]:
        lr, root = lr / (1 - beta1**step), root.div_((1 - beta2**step) ** 0.5)
    weights.addcdiv_(mean, root.add_(group["eps"]), value=-lr)
