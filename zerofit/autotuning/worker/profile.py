"""What a profile does after its timed steps: it traces two more of the script's passes, and then experiments."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from zerofit.autotuning.activations import Load
from zerofit.autotuning.candidates import MeshSizes
from zerofit.autotuning.cost_models.memory_model import activation_bytes
from zerofit.autotuning.findings import Calibration, Pass, Survey
from zerofit.autotuning.space import base_of, batch_splits, fractions_of
from zerofit.autotuning.tracing.fake_pass import Inputs
from zerofit.autotuning.tracing.memory import MemoryTracer
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.autotuning.worker.rates import measure_rates
from zerofit.autotuning.worker.replay import Replay, Room, resized
from zerofit.autotuning.worker.survey import Surveyor
from zerofit.autotuning.worker.variants import Variants, idle_tilings
from zerofit.config.activations import count_recomputed
from zerofit.engine.engine import Engine, insides_of
from zerofit.integrations.hugging_face.recomputation import stop_recomputing
from zerofit.zero.hooks import ModuleHook

_RENDEZVOUS = "the profile"
# The second shows what the script keeps from one pass into the next, such as the last logits.
_TRACED_PASSES = 2
_MOST_TRACED_SAMPLES = 16


def _thinned(sizes: list[int]) -> list[int]:
    """From the largest down, each at most two thirds of the one before. The others are interpolated."""
    kept: list[int] = []
    for size in sorted(sizes, reverse=True):
        if not kept or 3 * size <= 2 * kept[-1]:
            kept.append(size)
    return kept[::-1]


class Profile:
    def __init__(
        self, engine: Engine, survey: Survey, surveyor: Surveyor, limit: int | None, gauge: Gauge, pace: float
    ) -> None:
        self._engine, self._survey, self._gauge, self._pace = engine, survey, gauge, pace
        self._limit, self._model = limit or survey.default_limit, insides_of(engine).model
        self._surveyor, self._section = surveyor, base_of(survey).autotuning
        self._blocks = [unit.module for unit in self._model.table.units[1:]]
        fractions = 0, 1, survey.candidate.recomputation, surveyor.choices.own["recomputation"]
        searched = fractions_of(replace(survey, script_recomputes=False), self._section, surveyor.choices)
        self._counts = {count_recomputed(each, survey.blocks) for each in (*fractions, *searched)}
        # From here on the engine does all recomputation, and the trace adds what would be kept.
        insides_of(engine).changes.recompute(0)  # which puts the script's switches back
        if survey.script_recomputes:
            stop_recomputing(self._blocks)
        insides_of(engine).changes.recompute(survey.candidate.recomputation, "none")
        self._inputs: Inputs | None = None
        self._passes = self._carried = 0
        unit_of = {parameter: ref.unit.index for parameter, ref in self._model.table.refs.items()}
        self._trace = MemoryTracer(self._blocks, unit_of, engine.device)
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
            on_cpus = self._survey.device == "cpu"
            timeline = self._trace.timeline(candidate.micro_batch or 1, recomputed, with_heap=on_cpus)
            is_offloaded = insides_of(self._engine).changes.offload is not None
            self._activations = (timeline.without_offload() if is_offloaded else timeline).summary(self._counts)

    def measure(self) -> Iterator[dict[str, Any]]:
        """Call it on every rank. It gives findings as they come, since a later experiment may fail."""
        survey, gauge, activations = self._survey, self._gauge, self._activations
        footprint = dict(survey.footprints)[survey.candidate.sharding]
        at_rest = max(self._model.control.all_gather(_RENDEZVOUS, self._at_rest).values())
        gauge.release()
        folder = Path(survey.swap_folder).expanduser()
        rates = measure_rates(self._model, self._engine.config, gauge, self._limit - at_rest, folder)
        yield {"calibration": Calibration(activations, at_rest - footprint.device - self._carried, rates)}

        def need(load: Load, recomputes: bool) -> float:
            load = load._replace(offloads=insides_of(self._engine).changes.offload is not None)
            recomputed, sharded = survey.blocks * recomputes, footprint.shards_gradients
            return activation_bytes(activations, load, recomputed, sharded=sharded, device=survey.device)

        if self._model.control.all_true(_RENDEZVOUS, bool(self._inputs and survey.candidate.micro_batch)):
            assert self._inputs
            passes: list[Pass] = []
            keeps = self._surveyor.choices.of("keep", filter(activations.most, ("attention", "matmuls")))
            keeps = self._model.control.all_gather(_RENDEZVOUS, keeps)[0]
            sizes, room = _thinned(self._sizes(survey.candidate.mesh)), Room(at_rest, self._limit, need)
            for replayed in Replay(self._engine, self._inputs, gauge, self._pace).passes(sizes, keeps, room):
                passes.append(replayed)
                yield {"passes": passes}

    def _sizes(self, mesh: MeshSizes) -> list[int]:
        own = self._survey.candidate.micro_batch or 1
        return sorted({own, *(micro or 1 for micro, _ in batch_splits(self._section, self._survey, mesh))})

    def trace_variants(self) -> dict[str, Any]:
        """Call it on every rank, last: it destroys the engine. Gives this rank's share."""
        survey, blueprints, own = self._survey, self._surveyor.blueprints, self._survey.candidate
        self._engine.destroy()
        stop_recomputing(self._blocks)
        asked = own.tiling, *self._surveyor.choices.of("tiling", survey.tilings)
        tilings = [each for each in survey.tilings if each in asked]
        has_others = len(tilings) > 1 or any(each.mesh != own.mesh for each, _ in survey.footprints)
        if not (self._inputs and has_others):
            return {}
        # Tiles begin at some number of tokens, so a small micro-batch would not show them.
        given, wanted = own.micro_batch or 1, min(self._sizes(own.mesh)[-1], _MOST_TRACED_SAMPLES)
        larger = resized(self._inputs, given, wanted) if own.micro_batch else None
        for inputs, size in [(larger, wanted)] * bool(larger) + [(self._inputs, given)]:
            tracer = Variants(survey, inputs or self._inputs, size, self._counts)
            if variants := list(tracer.of(blueprints, tilings)):  # not so where an image's patches are the rows
                break
        of_own_mesh = [each for each in variants if each.mesh == own.mesh]
        idle = {"idle_tilings": idle_tilings(of_own_mesh, size)} if of_own_mesh else {}
        return {"variants": variants, "untraced": tracer.failures, **idle}
