"""What a profile does after its timed steps: it traces two more of the script's passes, and then experiments."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerofit.autotuning.activations import Load
from zerofit.autotuning.cost_models.memory_model import activation_bytes
from zerofit.autotuning.findings import Calibration, Pass, Survey
from zerofit.autotuning.space import base_of, batch_splits
from zerofit.autotuning.tracing.memory import MemoryTracer
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.autotuning.worker.rates import measure_rates
from zerofit.autotuning.worker.replay import Inputs, replay
from zerofit.config.activations import count_recomputed
from zerofit.engine.engine import Engine, insides_of
from zerofit.zero.hooks import ModuleHook

_RENDEZVOUS = "the profile"
# The second shows what the script keeps from one pass into the next, such as the last logits.
_TRACED_PASSES = 2


def _thinned(sizes: list[int]) -> list[int]:
    """From the largest down, each at most two thirds of the one before. The others are interpolated."""
    kept: list[int] = []
    for size in sorted(sizes, reverse=True):
        if not kept or 3 * size <= 2 * kept[-1]:
            kept.append(size)
    return kept[::-1]


class Profile:
    def __init__(self, engine: Engine, survey: Survey, limit: int | None, gauge: Gauge, pace: float) -> None:
        self._engine, self._survey, self._gauge, self._pace = engine, survey, gauge, pace
        self._limit, self._model = limit or survey.default_limit, insides_of(engine).model
        self._inputs: Inputs | None = None
        self._passes = self._carried = 0
        unit_of = {parameter: ref.unit.index for parameter, ref in self._model.table.refs.items()}
        self._trace = MemoryTracer([unit.module for unit in self._model.table.units[1:]], unit_of, engine.device)
        self._hook = engine.module.register_forward_pre_hook(ModuleHook(self._keep, boundary=False), with_kwargs=True)
        gauge.release()
        # With the gradients, which the footprint counts and replayed passes keep.
        are_freed = not any(each.is_allocated for each in self._model.reducer.accumulators.values())
        self._at_rest = gauge.used() + are_freed * self._model.plan.freed_gradient_bytes()
        self._trace.begin()

    @property
    def is_traced(self) -> bool:
        """On all ranks, at the end of a step."""
        return self._model.control.all_true(_RENDEZVOUS, self._passes >= _TRACED_PASSES)

    def _keep(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            self._hook.remove()
            self._inputs = args, dict(kwargs)

    def after_backward(self) -> None:
        self._passes += 1
        if self._passes == 1:
            self._carried = self._trace.live_bytes
            self._trace.next_pass()
        elif self._passes == _TRACED_PASSES:
            self._trace.end()
            candidate, blocks = self._survey.candidate, self._survey.blocks
            recomputed = count_recomputed(candidate.recomputation, blocks)
            self._activations = self._trace.timeline(candidate.micro_batch or 1, recomputed).summary(range(blocks + 1))

    def measure(self) -> Iterator[dict[str, Any]]:
        """Call it on every rank. It gives findings as they come, since a later experiment may fail."""
        survey, gauge, activations = self._survey, self._gauge, self._activations
        footprint = dict(survey.footprints)[survey.candidate.sharding]
        at_rest = max(self._model.control.all_gather(_RENDEZVOUS, self._at_rest).values())
        gauge.release()
        folder = Path(survey.swap_folder).expanduser()
        rates = measure_rates(self._model, self._engine.config, gauge, self._limit - at_rest, folder)
        yield {"calibration": Calibration(activations, at_rest - footprint.device - self._carried, rates)}

        def fits(size: int, recomputes: bool) -> bool:
            recomputed, sharded = survey.blocks * recomputes, footprint.shards_gradients
            need = activation_bytes(activations, Load(size), recomputed, sharded=sharded, device=survey.device).value
            return self._model.control.all_true(_RENDEZVOUS, bool(at_rest + 1.2 * need < self._limit))

        if self._model.control.all_true(_RENDEZVOUS, bool(self._inputs and survey.candidate.micro_batch)):
            assert self._inputs
            passes: list[Pass] = []
            sizes = {
                micro or 1 for micro, _ in batch_splits(base_of(survey).autotuning, survey.candidate, survey.ranks)
            }
            for replayed in replay(self._engine, self._inputs, _thinned(list(sizes)), fits, gauge, self._pace):
                passes.append(replayed)
                yield {"passes": passes}
