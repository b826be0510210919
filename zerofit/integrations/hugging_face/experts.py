"""transformers' modules of fused experts. This module is a `Library` of parallel/expert/plan.py."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.parallel.expert.plan import Experts, Interface, LayerPlan


class _Dbrx(Interface):
    """Its experts' matrices lie one under the other."""

    def stacks(self, module: nn.Module, count: int) -> list[Tensor]:
        return list(module.parameters())


class _Llama4(Interface):
    """Each expert gets every token, times a score that is 0 unless it was chosen. Zeros give zeros, and stay here."""

    def fits(self, module: nn.Module) -> bool:
        return True

    def from_model(self, plan: LayerPlan, experts: Experts, args: Any, kwargs: dict[str, Any]) -> Tensor:
        rows = next(iter(args or kwargs.values()))
        numbers = torch.arange(len(rows), device=rows.device) // max(len(rows) // plan.count, 1)
        return experts(rows, numbers.where(rows.any(dim=1), -1)[:, None], rows.new_ones(len(rows), 1))

    def to_module(self, module: Any, forward: Callable[..., Tensor]) -> Experts:
        def in_equal_batches(hidden: Tensor, chosen: Tensor, _scores: Tensor) -> Tensor:
            numbers = chosen[:, 0]
            ranks = nn.functional.one_hot(numbers, module.num_experts).cumsum(0).gather(1, chosen)[:, 0] - 1
            places = numbers * (length := int(ranks.max()) + 1) + ranks
            batches = hidden.new_zeros(module.num_experts * length, hidden.shape[1]).index_put((places,), hidden)
            return forward(batches)[places]

        return in_equal_batches


_OTHERS = {"DbrxExperts": _Dbrx(), "Llama4TextExperts": _Llama4()}


def interface_of(module: nn.Module) -> Interface | None:
    # `use_experts_implementation` sets these on the modules whose implementations can be exchanged.
    if all(name in vars(module) for name in ("has_gate", "is_transposed", "num_experts")):
        return Interface()
    return _OTHERS.get(type(module).__name__) if type(module).__module__.startswith("transformers.") else None
