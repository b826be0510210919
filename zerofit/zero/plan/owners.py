"""For optimizers that need full tensors: each parameter has one owner rank, which alone holds its state."""

import heapq
from collections import Counter
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from zerofit.optim import blockwise
from zerofit.optim.kinds import Reach, Reaches, cost_of_update, state_bytes, steps_in_parts
from zerofit.zero.plan.flats import FlatPlan
from zerofit.zero.plan.memory_plan import Bytes, Plan
from zerofit.zero.plan.policy import Policy


def balance(costs: Sequence[float], ranks: int) -> list[int]:
    """An owner for each cost: the dearest first, each to the rank with the least so far."""
    loads, owners = [(0.0, rank) for rank in range(ranks)], [0] * len(costs)
    for item in sorted(range(len(costs)), key=lambda item: -costs[item]):
        load, owners[item] = loads[0]
        heapq.heapreplace(loads, (load + costs[item], owners[item]))
    return owners


def goes_flat_by_flat(optimizer: Optimizer, policy: Policy) -> bool:
    """Then only one flat's state leaves the disk at a time. And the full weights and gradients of all that a rank owns
    would take more than low-bit state saves."""
    return policy.state_tier == "disk" or (blockwise.is_blockwise(optimizer) and steps_in_parts(optimizer))


def assign_owners(plan: Plan, reaches: Reaches) -> dict[Tensor, int]:
    """Each is an index in the group of the parameter's unit. Parameters that are left out belong to its first rank."""
    weights = state_bytes(filter(blockwise.is_blockwise, reaches), bf16_moments=False)  # these are there to save memory
    costs = {
        parameter: cost_of_update(optimizer, parameter.shape) * weights.get(parameter, 1)
        for optimizer, reach in reaches.items()
        if reach is Reach.TENSOR
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    owners: dict[Tensor, int] = {}
    for axes in plan.shard_groups:
        members = {p for flat in plan.flats() if flat.shard_axes == axes for p in flat.parameters.values()}
        parameters = [parameter for parameter in costs if parameter in members]
        owners.update(zip(parameters, balance([costs[p] for p in parameters], plan.mesh.size(axes)), strict=True))
    return owners


def bytes_for_owning(plan: Plan, reaches: Reaches, index: int) -> Bytes:
    """Beyond the plan, for the rank with this index in its group: an owner's copies of weights and gradients during
    a step, and a sole owner's extra state."""
    policy = plan.policy
    extra: Bytes = Counter()
    flat_of: dict[Tensor, FlatPlan] = {p: flat for flat in plan.all_flats() for p in flat.parameters.values()}
    for optimizer, reach in reaches.items():
        if reach is Reach.ELEMENT or policy.state_tier == "disk" or (reach is Reach.MODEL and index):
            continue
        if goes_flat_by_flat(optimizer, policy):
            extra.update(_for_blockwise(plan, reaches, optimizer, index))
            continue
        for parameter, state in state_bytes([optimizer], bf16_moments=False).items():
            if (flat := flat_of.get(parameter)) and not plan.holds(flat):
                continue
            ranks, split = (flat.layout.ranks, flat.splits.get(parameter)) if flat else (plan.ranks, None)
            owners = 1 if reach is Reach.MODEL else ranks
            size = (split.own_shape if split else parameter.shape).numel()
            width = policy.master_dtype(parameter.dtype).itemsize
            extra["whole tensors", policy.update_tier] += 2 * width * size // owners
            extra["optimizer", policy.state_tier] += int(state * size // owners - state * size // ranks)
    return extra


def _for_blockwise(plan: Plan, reaches: Reaches, optimizer: Optimizer, index: int) -> Bytes:
    """By the tensors that this rank really owns. Its state may be less than the plan's even share."""
    policy, owners, widths = plan.policy, assign_owners(plan, reaches), state_bytes([optimizer], bf16_moments=False)
    beyond_even, largest = 0.0, 0
    for flat in (flat for flat in plan.flats() if flat.trainable):
        its = [parameter for parameter in flat.parameters.values() if parameter in widths]
        beyond_even += sum(widths[p] * p.numel() * ((owners[p] == index) - 1 / flat.layout.ranks) for p in its)
        owned = sum(parameter.numel() for parameter in its if owners[parameter] == index)
        largest = max(largest, owned * policy.master_dtype(flat.dtype).itemsize)
    return Counter(
        {("optimizer", policy.state_tier): int(beyond_even), ("whole tensors", policy.update_tier): 2 * largest}
    )
