"""How unevenly tokens fall on a mixture's experts, and on the ranks that hold them."""

import torch

from zerofit.engine import Engine
from zerofit.training.monitor.sinks import Record


class ExpertLoad:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._before = engine, engine.tokens_per_expert()

    def take(self) -> Record:
        """Call it on every rank. For all ranks' tokens since the last time; an imbalance is the worst layer's."""
        engine, before, self._before = self._engine, self._before, self._engine.tokens_per_expert()
        if not before:
            return {}
        new = [count - before[name] for name, count in self._before.items()]
        totals = engine.sum_over_ranks(torch.cat(new)).cpu().double()
        layers = [layer for layer in totals.split(list(map(len, new))) if layer.any()]
        if not layers:
            return {}
        by_rank = [layer.view(engine.config.expert_parallel.size, -1).sum(1) for layer in layers]
        return {
            "experts/imbalance": max(float(layer.max() / layer.mean()) for layer in layers),
            "experts/rank_imbalance": max(float(layer.max() / layer.mean()) for layer in by_rank),
            "experts/idle": float((torch.cat(layers) == 0).double().mean()),
        }
