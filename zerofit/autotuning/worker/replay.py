"""Runs the model on more or fewer copies of a batch that the script gave it, to time other micro-batch sizes."""

import contextlib
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.autotuning.activations import Load
from zerofit.autotuning.findings import Pass, at_pace
from zerofit.autotuning.tracing.fake_pass import Inputs, loss_in
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.config.activations import Kept
from zerofit.engine.engine import Engine, insides_of
from zerofit.training.monitor.stopwatch import Stopwatch

_RENDEZVOUS = "the profile"
_FEWEST, _MOST, _ENOUGH_SECONDS = 3, 9, 1.0
_HEADROOM = 1.2


class Room(NamedTuple):
    at_rest: int
    limit: int
    need: Callable[[Load, bool], float]
    """A pass's predicted bytes, by whether it recomputes."""


class _Timed(NamedTuple):
    seconds: float
    computing: float
    pace: float


def resized(inputs: Inputs, given: int, wanted: int) -> Inputs | None:
    """None if no input has the samples along its first dimension."""
    found = []

    def resize(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.dim() or len(value) != given:
            return value
        found.append(value)
        return value.detach()[torch.arange(wanted, device=value.device) % given]

    changed: Inputs = torch_internals.tree_map(resize, inputs)
    return changed if found else None


class Replay:
    """Call its methods on every rank. They spoil the gradients."""

    def __init__(self, engine: Engine, inputs: Inputs, gauge: Gauge, pace: float) -> None:
        self._engine, self._inputs, self._gauge, self._pace = engine, inputs, gauge, pace
        self._model, self._changes = insides_of(engine).model, insides_of(engine).changes

    def _run(self, inputs: Inputs) -> None:
        loss = loss_in(self._engine(*inputs[0], **inputs[1]))
        with self._model.backward(before_step=False):
            loss.backward()

    def _warms_up(self, inputs: Inputs) -> bool:
        """False for a size that the model cannot take, as batch normalisation cannot take one sample."""
        has_run = False
        with contextlib.suppress(Exception):
            self._run(inputs)
            has_run = True
        return self._model.control.all_true(_RENDEZVOUS, has_run)

    def _over_ranks(self, seconds: float, computing: float) -> _Timed:
        mine = _Timed(seconds, computing, self._gauge.pace(seconds))
        times, computed, paces = zip(*self._model.control.all_gather(_RENDEZVOUS, mine).values(), strict=True)
        return _Timed(max(times), statistics.mean(computed), max(paces))

    def _time(self, inputs: Inputs) -> tuple[float, float]:
        """A pass's seconds, and those of them in which it waits."""
        timed = [self._over_ranks(0.1, 0)]
        while len(timed) <= _FEWEST or (len(timed) <= _MOST and sum(each.seconds for each in timed) < _ENOUGH_SECONDS):
            start, stopwatch = self._gauge.now(), Stopwatch(self._engine)
            self._run(inputs)
            parts = stopwatch.stop()
            seconds = self._gauge.now() - start
            timed.append(self._over_ranks(seconds, seconds - parts["communication"] - parts["offload"]))
        pairs = itertools.pairwise(timed)
        computing = [at_pace(each.computing, (before.pace + each.pace) / 2, self._pace) for before, each in pairs]
        waiting = statistics.median(each.seconds - each.computing for each in timed[1:])
        return statistics.median(computing) + waiting, waiting

    def passes(self, sizes: list[int], keeps: Sequence[Kept], room: Room) -> Iterator[Pass]:
        """Each size with and without recomputation, and each of `keeps` at one size.

        On the CPU a pass over the limit ends the profile, so the leanest goes first, and each corrects the next's need.
        """
        given, untimed = self._engine.train_micro_batch_size_per_gpu(), [keep for keep in keeps if keep != "none"]
        unforeseen_per_sample = 0.0
        for size in sizes:
            inputs = resized(self._inputs, given, size)
            if not self._model.control.all_true(_RENDEZVOUS, inputs is not None) or not inputs:
                return
            ways: list[tuple[bool, Kept]] = [(True, "none"), *((True, keep) for keep in untimed), (False, "none")]
            for recomputes, keep in ways if len(self._model.table.units) > 1 else ways[-1:]:
                need = room.need(Load(size, keep), recomputes)
                fits = room.at_rest + _HEADROOM * (need + unforeseen_per_sample * size) < room.limit
                if not self._model.control.all_true(_RENDEZVOUS, bool(fits)):
                    continue
                self._changes.recompute(float(recomputes), keep)
                self._gauge.release()
                self._gauge.reset_peak()
                if self._warms_up(inputs):
                    untimed = [each for each in untimed if each != keep]
                    seconds, waiting = self._time(inputs)
                    unforeseen_per_sample = max(self._gauge.peak() - room.at_rest - need, 0) / size
                    yield Pass(size, recomputes, seconds, keep, waiting)
