"""Notices for a method that was asked for, but leaves out much of the model's weights."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from zerofit.config import Config
from zerofit.config.optimizers import MatrixParams
from zerofit.errors import size_text, some_of
from zerofit.optim.combined import parts_of
from zerofit.parallel.plan import TensorPlan
from zerofit.zero.plan.memory_plan import Plan


def _over_layers(sizes: Mapping[str, int]) -> Counter[str]:
    """Added up by name, with a * for a layer's number."""
    sums: Counter[str] = Counter()
    for name, size in sizes.items():
        sums[re.sub(r"\b\d+\b", "*", name)] += size
    return sums


def _left_out(model: nn.Module, among: Collection[Tensor], reached: Collection[Tensor]) -> tuple[float, str] | None:
    """If that is most of the weights: their share, and the largest of them."""
    total = sum(parameter.numel() for parameter in among)
    sizes = _over_layers({name: p.numel() for name, p in model.named_parameters() if p in among and p not in reached})
    if 2 * sizes.total() <= total:
        return None
    return sizes.total() / total, some_of([f"{name} ({size / total:.0%})" for name, size in sizes.most_common()], 3)


def of_tensor_plan(model: nn.Module, plan: TensorPlan, config: Config) -> Iterator[str]:
    if plan.styles and (found := _left_out(model, set(model.parameters()), plan.splits)):
        share, largest = found
        yield (
            f"{config.source}: tensor_parallel splits only {1 - share:.0%} of the weights.\n"
            f"  These stay whole on each rank of a group: {largest}.\n"
            "  A plan can split only Linear and Embedding layers. Stage 3 without tensor_parallel shards all weights."
        )


def of_sharding(plan: Plan, config: Config) -> Iterator[str]:
    sizes = _over_layers(plan.whole)
    if sizes and plan.policy.shard_weights:
        largest = some_of([f"{name} ({size:,} bytes)" for name, size in sizes.most_common()])
        yield (
            f"{config.source}: {size_text(sizes.total())} cannot be sharded, and stay whole on every rank:\n"
            f"  {largest}.\n"
            "  Stage 3 shards floating-point parameters, and those that bitsandbytes or torchao has quantised."
        )


def of_optimizer(model: nn.Module, optimizer: Optimizer | None, config: Config) -> Iterator[str]:
    """For the optimizer that the config names."""
    if not (optimizer and config.optimizer and isinstance(config.optimizer.params, MatrixParams)):
        return
    kind = config.optimizer.type
    held = {part: {p for group in part.param_groups for p in group["params"]} for part in parts_of(optimizer)}
    reached = {parameter for part, its in held.items() if type(part).__name__ == kind for parameter in its}
    if found := _left_out(model, set().union(*held.values()), reached):
        share, largest = found
        advice = "\n  If any of these is a stack of experts' matrices, name it in optimizer.params.expert_parameters."
        has_stacks = kind == "Muon" and any(p.dim() == 3 for its in held.values() for p in its - reached)
        yield f"{config.source}: {kind} leaves {share:.0%} of the trained weights to AdamW:\n  {largest}." + (
            advice if has_stacks else ""
        )
