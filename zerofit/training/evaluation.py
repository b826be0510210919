"""Evaluation across ranks, in which each sample counts once."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from zerofit.engine import Engine
from zerofit.engine.data.batches import as_scalar, count_samples, loss_and_count
from zerofit.engine.step.whole_batch import evaluating
from zerofit.errors import ZerofitError

LossFunction = Callable[[Engine, Any], Any]


def exact_loader(engine: Engine, dataset: Any, **options: Any) -> Any:
    """It gives each sample once, in order, and None to a rank that has none left."""
    return engine.dataloader(dataset, **options | {"shuffle": False, "drop_last": False, "repeat": False})


def _as_tensor(value: Any) -> Any:
    return torch.tensor(float(value)) if isinstance(value, int | float) else value


def evaluate(engine: Engine, dataset: Any, loss_fn: LossFunction, **loader_options: Any) -> dict[str, float]:
    """Call it on every rank. Gives the means over the dataset, on all of them.

    `loss_fn(engine, batch)` returns a batch's mean loss, `(mean, count)`, or a dict of metrics of either form.
    """
    is_pipelined = engine.config.pipeline.stages > 1  # its stages need several micro-batches at once
    size = engine.train_micro_batch_size_per_gpu() * (engine.gradient_accumulation_steps() if is_pipelined else 1)
    loader_options["batch_size"] = loader_options.get("batch_size") or size
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, dtype=torch.float64, device=engine.device))

    def add(_engine: Engine, batch: Any) -> Tensor:
        result = loss_fn(engine, batch)
        # A Hugging Face output is a mapping too, but not one of metrics.
        is_metrics = isinstance(result, Mapping) and not hasattr(result, "to_tuple")
        for name, value in result.items() if is_metrics else [("loss", result)]:
            is_pair = isinstance(value, tuple) and len(value) == 2
            pair = (_as_tensor(value[0]), value[1]) if is_pair else (_as_tensor(value), count_samples(batch))
            mean, count = loss_and_count(pair, 0)
            weight = as_scalar(count, engine.device).double()
            # The mean of no tokens is NaN.
            sums[name] += torch.stack([torch.where(weight > 0, mean.to(engine.device).sum() * weight, 0), weight])
        return torch.zeros((), device=engine.device)

    with engine.monitor.paused(), evaluating(engine), torch.no_grad():
        for batch in exact_loader(engine, dataset, **loader_options):
            if is_pipelined:
                engine.eval_batch(batch, add)
            elif batch is not None:
                add(engine, batch)
        by_rank = engine.gather_from_ranks({name: pair.tolist() for name, pair in sums.items()})
    if not any(by_rank):
        raise ZerofitError("The evaluation dataset gave no samples. A stream must start again at each pass.")
    means = {}
    for name in dict.fromkeys(name for theirs in by_rank for name in theirs):
        total, count = map(sum, zip(*(theirs[name] for theirs in by_rank if name in theirs), strict=True))
        means[name] = total / count if count else math.nan
    return means
