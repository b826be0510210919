"""Runs the model on more or fewer copies of a batch that the script gave it, to time other micro-batch sizes."""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.autotuning.findings import Pass, at_pace
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.engine.engine import Engine, insides_of
from zerofit.zero.hooks import tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]
_RENDEZVOUS, _REPEATS = "the profile", 3


class _Timed(NamedTuple):
    seconds: float
    pace: float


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
    return model.control.all_true(_RENDEZVOUS, has_run)


def _time_a_pass(engine: Engine, inputs: Inputs, gauge: Gauge, wanted_pace: float) -> float:
    def slowest(seconds: float) -> _Timed:
        ranks = insides_of(engine).model.control.all_gather(_RENDEZVOUS, _Timed(seconds, gauge.pace(seconds))).values()
        return _Timed(max(each.seconds for each in ranks), max(each.pace for each in ranks))

    scaled, before = [], slowest(0.1).pace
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
        if not model.control.all_true(_RENDEZVOUS, resized is not None) or not resized:
            return
        for recomputes in (False, True) if len(model.table.units) > 1 else (False,):
            if not fits(size, recomputes):
                continue
            insides_of(engine).changes.recompute(float(recomputes))
            gauge.release()
            if _warms_up(engine, resized):
                yield Pass(size, recomputes, _time_a_pass(engine, resized, gauge, pace))
