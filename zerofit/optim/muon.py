"""torch's Muon for a mixture's stacked experts, beside AdamW."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from zerofit.optim.combined import Combined


class Muon(torch.optim.Muon):
    """It also takes stacks of matrices, and gives each matrix the update that it would get as a parameter of its own.

    It has torch's name, options and state, by which a checkpoint knows it.
    """

    def __init__(self, params: ParamsT, lr: float, **options: Any) -> None:
        checked = torch.optim.Muon([{"params": []}], lr, **options)
        Optimizer.__init__(self, params, checked.defaults)  # torch's own refuses a stack

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            momenta: dict[Tensor, Tensor] = {}
            for parameter in group["params"]:
                if parameter.grad is not None:
                    momenta |= self._matrices_of(parameter, parameter.grad)
            if momenta:
                on_views = torch.optim.Muon([{key: group[key] for key in self.defaults} | {"params": list(momenta)}])
                on_views.state.update({matrix: {"momentum_buffer": buffer} for matrix, buffer in momenta.items()})
                on_views.step()
        return loss

    def _matrices_of(self, parameter: Tensor, gradient: Tensor) -> dict[Tensor, Tensor]:
        """Views of the weights, with their gradients attached, and of their momenta."""
        state = self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        tensors = parameter.detach(), gradient, state["momentum_buffer"]
        momenta = {}
        for matrix, its_gradient, momentum in zip(*tensors, strict=True) if parameter.dim() == 3 else [tensors]:
            matrix.grad, momenta[matrix] = its_gradient, momentum
        return momenta


class MuonWithExperts(Combined):
    """Muon and AdamW for a model with stacked experts, which can divide the parameters between them in two ways.

    Muon has the experts' matrices, and AdamW their biases. A stored checkpoint may have it the other way round. The
    state of one optimizer is of no use to the other, so such a run goes on `swapped`.
    """

    def __init__(self, muon: Muon, adam: Optimizer, stacks: Collection[Tensor], biases: Collection[Tensor]) -> None:
        """Both optimizers come with the stacks and the biases in their groups."""
        self._muon, self._adam, self._stacks, self._biases = muon, adam, stacks, biases
        self._members = [(part, group, group["params"]) for part in (muon, adam) for group in part.param_groups]
        self._divide(swapped=False)  # Combined refuses a parameter that is in both
        super().__init__([muon, adam])
        self.swap(False)

    def swap(self, swapped: bool) -> None:
        """The parameters that move leave their state behind, so only a load may keep the change."""
        self.swapped = swapped
        self._divide(swapped)
        self.param_groups[:] = [group for _, group, _ in self._members if group["params"]]
        has_matrices = any(group["params"] for group in self._muon.param_groups)
        self.parts = [self._muon, self._adam] if has_matrices else [self._adam]

    def _divide(self, swapped: bool) -> None:
        of_muon, of_adam = (self._biases, self._stacks) if swapped else (self._stacks, self._biases)
        for part, group, members in self._members:
            others = of_adam if part is self._muon else of_muon
            group["params"] = [parameter for parameter in members if parameter not in others]
