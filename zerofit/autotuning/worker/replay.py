"""Runs the model on more or fewer copies of a batch that the script gave it, to time other micro-batch sizes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.autotuning.findings import Pass, at_pace
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.engine.blocks.recomputation import recompute_blocks
from zerofit.engine.engine import Engine, insides_of
from zerofit.zero.hooks import tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_MEETING, _REPEATS = "the profile", 3


def _resized(inputs: Inputs, given: int, wanted: int) -> Inputs | None:
    """None if no input has the samples along its first dimension."""
    found = []

    def resize(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim() or len(value) != given:
            return value
        found.append(value)
        return value.detach()[torch.arange(wanted, device=value.device) % given]

    resized: Inputs = torch_internals.tree_map(resize, inputs)
    return resized if found else None


def _one_pass(engine: Engine, inputs: Inputs) -> None:
    outputs = [tensor for tensor in tensors_in(engine(*inputs[0], **inputs[1])) if tensor.requires_grad]
    losses = [tensor for tensor in outputs if not tensor.dim()] or [tensor.mean() for tensor in outputs[:1]]
    del outputs
    with insides_of(engine).model.backward(before_step=False):
        losses[0].backward()


def _warms_up(engine: Engine, inputs: Inputs) -> bool:
    """False for a size that the model cannot take, as batch normalisation cannot take one sample."""
    model, has_run = insides_of(engine).model, False
    with contextlib.suppress(Exception):
        _one_pass(engine, inputs)
        has_run = True
    return all(model.meet(_MEETING, has_run).values())


def _time_a_pass(engine: Engine, inputs: Inputs, gauge: Gauge, wanted_pace: float) -> float:
    def slowest(seconds: float) -> list[float]:
        ranks = insides_of(engine).model.meet(_MEETING, [seconds, gauge.pace(seconds)]).values()
        return list(map(max, zip(*ranks, strict=True)))

    scaled, (_, before) = [], slowest(0.1)
    for _ in range(_REPEATS):
        start = gauge.now()
        _one_pass(engine, inputs)
        seconds, after = slowest(gauge.now() - start)
        scaled.append(at_pace(seconds, (before + after) / 2, wanted_pace))
        before = after
    return statistics.median(scaled)


def replay(
    engine: Engine, inputs: Inputs, sizes: list[int], fits: Callable[[int, bool], bool], gauge: Gauge, pace: float
) -> Iterator[Pass]:
    """Call it on every rank. It spoils the gradients."""
    model, given = insides_of(engine).model, engine.train_micro_batch_size_per_gpu()
    for size in sizes:
        resized = _resized(inputs, given, size)
        if not all(model.meet(_MEETING, resized is not None).values()) or not resized:
            return
        for recomputes in (False, True)[: 1 + (len(model.units) > 1)]:
            if not fits(size, recomputes):
                continue
            recompute_blocks(model, float(recomputes))
            gauge.release()
            if _warms_up(engine, resized):
                yield Pass(size, recomputes, _time_a_pass(engine, resized, gauge, pace))
