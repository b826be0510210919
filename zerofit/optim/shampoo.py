"""Blocked Shampoo (Gupta et al., 2018; Anil et al., 2020), with each block's step size grafted from Adam."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from zerofit.config.optimizers import ShampooParams


def _inverse_fourth_root(statistics: Tensor, damping: float) -> Tensor:
    values, vectors = torch.linalg.eigh(statistics.double())
    # Relative damping: an eigenvalue that is only rounding noise must not decide the direction.
    values = values.clamp(min=0) + (damping * values[-1]).clamp(min=1e-30)
    return ((vectors * values**-0.25) @ vectors.T).to(statistics.dtype)


class Shampoo(torch.optim.Optimizer):
    """For tensors of two or more dimensions, each seen as a matrix with its first dimension as the rows."""

    def __init__(self, params: ParamsT, settings: ShampooParams) -> None:
        names = "lr betas eps weight_decay block_size root_interval damping preconditioners_on_host"
        super().__init__(params, settings.model_dump(include=set(names.split())))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    direction = self._direction(parameter.grad.flatten(1), self.state[parameter], group)
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction.view_as(parameter), alpha=group["lr"])
        return loss

    def _direction(self, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        state["step"] = step = int(state["step"]) + 1
        beta1, beta2 = group["betas"]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2**step)
        direction = mean / (square.sqrt() + group["eps"])

        if group["preconditioners_on_host"]:
            gradient, mean = gradient.cpu(), mean.cpu()
        size = group["block_size"]
        for row, column in itertools.product(*(range(0, length, size) for length in gradient.shape)):
            block = slice(row, row + size), slice(column, column + size)
            left = self._root(f"left.{row}.{column}", gradient[block], state, group)
            right = self._root(f"right.{row}.{column}", gradient[block].T, state, group)
            preconditioned = (left @ mean[block] @ right).to(direction.device)
            direction[block] = preconditioned * (direction[block].norm() / preconditioned.norm().clamp(min=1e-30))
        return direction

    def _root(self, key: str, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        """Takes the gradient into one side's statistics, and gives that side's current inverse root."""
        if key not in state:
            state[key] = gradient.new_zeros(len(gradient), len(gradient))
        beta2 = group["betas"][1]
        state[key].addmm_(gradient, gradient.T, beta=beta2, alpha=1 - beta2)
        if (state["step"] - 1) % group["root_interval"] == 0:
            state[f"{key}.root"] = _inverse_fourth_root(state[key], group["damping"])
        root: Tensor = state[f"{key}.root"]
        return root
