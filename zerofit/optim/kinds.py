"""What an optimizer needs to see of a parameter: any slice of it, or the whole tensor."""

import torch
from torch.optim import Optimizer

from zerofit.errors import ZerofitError
from zerofit.optim.lion import Lion

_TORCH_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_ELEMENTWISE = {Lion, *(getattr(torch.optim, name) for name in _TORCH_ELEMENTWISE.split())}


def is_elementwise(optimizer: Optimizer) -> bool:
    """An unknown optimizer gets whole tensors: on slices, one like Adafactor silently computes another update."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ZerofitError(
            "LBFGS couples all parameters and runs the model itself, so its work cannot be shared among ranks. "
            "Use an optimizer that updates each tensor on its own, such as AdamW."
        )
    return type(optimizer) in _ELEMENTWISE


def states_per_weight(optimizer: Optimizer) -> int:
    """How many values the optimizer keeps for each weight. For an unknown one, Adam's two are the guess."""
    group = optimizer.param_groups[0]
    if isinstance(optimizer, torch.optim.SGD):
        return int(bool(group["momentum"]))
    if isinstance(optimizer, torch.optim.RMSprop):
        return 1 + bool(group["momentum"]) + bool(group["centered"])
    if isinstance(optimizer, torch.optim.Adafactor):
        return 0  # a row and a column for each matrix
    if isinstance(optimizer, Lion | torch.optim.Adagrad | torch.optim.ASGD | torch.optim.Muon):
        return 1
    return 2 + bool(group.get("amsgrad"))
