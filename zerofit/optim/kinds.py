"""What an optimizer must see at once, what it keeps, and what its update costs."""

import contextlib
import copy
import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from enum import Enum

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.optim import blockwise
from zerofit.optim.adam import UncorrectedAdam
from zerofit.optim.lamb import Lamb
from zerofit.optim.lion import Lion
from zerofit.optim.muon import Muon
from zerofit.optim.shampoo import Shampoo


class Reach(Enum):
    ELEMENT = "any slice of a tensor"
    TENSOR = "a full tensor"
    MODEL = "all its tensors"


Reaches = dict[Optimizer, Reach]
"""The optimizer, or its parts, with what each must see at once."""


# Exact classes only: a subclass may have changed the update.
_TORCH_ELEMENTWISE = "Adadelta Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD"
_ELEMENTWISE = {Lion, UncorrectedAdam, *(getattr(torch.optim, name) for name in _TORCH_ELEMENTWISE.split())}
_TENSORWISE = {Lamb, Muon, Shampoo, torch.optim.Adafactor, torch.optim.Muon, torch.optim.SparseAdam}
_WITH_MOMENTS = {Lion, UncorrectedAdam, *(getattr(torch.optim, name) for name in "Adam AdamW NAdam RAdam SGD".split())}
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")
"""The keys of the state that can be kept in bf16."""


def reach_of(optimizer: Optimizer) -> Reach:
    """An unknown optimizer never gets slices: on those, one like Adafactor silently computes another update."""
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ZerofitError(
            "LBFGS couples all parameters and runs the model itself, so its work cannot be shared among ranks. "
            "Use an optimizer that needs no closure, such as AdamW."
        )
    if torch_internals.has_replaced_step(optimizer):  # what that does cannot be tried out on a copy
        return Reach.MODEL
    if type(optimizer) in _ELEMENTWISE:
        return Reach.ELEMENT
    if type(optimizer) in _TENSORWISE or blockwise.is_blockwise(optimizer):
        return Reach.TENSOR
    with contextlib.suppress(Exception):  # one that cannot be tried out gets the safe answer
        if torch.equal(*(_first_toy_after_steps(optimizer, toys) for toys in (1, 2))):
            return Reach.TENSOR
    return Reach.MODEL


def _first_toy_after_steps(optimizer: Optimizer, toys: int) -> Tensor:
    """Steps a copy of the optimizer on toy tensors. Does the first end the same whether it has company or not?"""
    groups = [group for group in optimizer.param_groups if group["params"]]
    kept: dict[int, object] = {id(parameter): parameter for group in groups for parameter in group["params"]}
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name == "state":
            twin.state = defaultdict(dict)
        elif isinstance(value, OrderedDict) and name.endswith("_hooks"):
            setattr(twin, name, OrderedDict())
        elif name != "step":  # a scheduler's wrapper around the original's method
            setattr(twin, name, copy.deepcopy(value, kept))

    dimensions = groups[0]["params"][0].dim()
    tensors = [torch.full((4,) * dimensions, 0.5, device="cpu").requires_grad_() for _ in range(toys)]
    twin.param_groups = [next(group for group in twin.param_groups if group["params"]) | {"params": tensors}]
    twin.param_groups[0]["lr"] = 0.1  # a warm-up may have it at 0
    with torch.random.fork_rng(devices=[]):
        for step in range(4):
            for index, tensor in enumerate(tensors):
                torch.default_generator.manual_seed(2 * step + index)
                tensor.grad = (1 + torch.rand_like(tensor)) * 10 ** (index + step % 2)
            torch.default_generator.manual_seed(step)
            twin.step()
    return tensors[0].detach()


def cost_of_update(optimizer: Optimizer, shape: torch.Size) -> float:
    """In proportion to the arithmetic, for sharing full tensors evenly among their owners."""
    if isinstance(optimizer, torch.optim.Muon):
        return shape.numel() * min(shape[-2:])
    if isinstance(optimizer, Shampoo):
        block = optimizer.defaults["block_size"]
        return shape.numel() * (min(shape[0], block) + min(math.prod(shape[1:]), block))
    return shape.numel()


def steps_in_parts(optimizer: Optimizer) -> bool:
    """Whether stepping it once for each of some subsets of its parameters is the same as stepping it once."""
    is_known = type(optimizer) in _ELEMENTWISE | _TENSORWISE or blockwise.is_blockwise(optimizer)
    return is_known and not torch_internals.has_replaced_step(optimizer)


def state_bytes(optimizers: Iterable[Optimizer], bf16_moments: bool) -> dict[Tensor, float]:
    """For each parameter, the bytes of optimizer state for each of its weights."""
    sizes: dict[Tensor, float] = {}
    for optimizer in optimizers:
        if blockwise.is_blockwise(optimizer):
            sizes |= blockwise.state_bytes(optimizer)
            continue
        halved = bf16_moments and type(optimizer) in _WITH_MOMENTS
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            width = torch.promote_types(parameter.dtype, torch.float32).itemsize
            sizes[parameter] = _states_per_weight(optimizer) * (2 if halved and width == 4 else width)
    return sizes


def _states_per_weight(optimizer: Optimizer) -> int:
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
    if isinstance(optimizer, Shampoo):
        return 6  # Adam's two, and for square blocks two statistics and their roots
    return 2 + bool(group.get("amsgrad"))
