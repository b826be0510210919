"""Runs inside a trial's workers: puts the candidate in place, times the script's own steps, and ends the process."""

import functools
import itertools
import math
import os
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from zerofit.autotuning.findings import InputSize, Survey, Timing, TrialSpec, report
from zerofit.autotuning.settings import with_candidate
from zerofit.autotuning.worker.gauge import Gauge, gauge_for
from zerofit.autotuning.worker.profile import Profile
from zerofit.autotuning.worker.survey import Surveyor, swap_folder_for
from zerofit.comm.world import World
from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.engine.build.capacity import Capacity
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.engine import Engine, insides_of
from zerofit.integrations.hugging_face.trainer import turn_off_trainers_saves
from zerofit.phases import Phase
from zerofit.zero.hooks import ModuleHook, WrappedMethod, takes_hooks, tensors_in
from zerofit.zero.registry import Registry
from zerofit.zero.state.shards import Shard

_WRITE_FILES = ("checkpoint", "monitor", "flops_profiler", "csv_monitor", "jsonl_monitor", "tensorboard", "wandb")
_COMPARED_STEPS = 8


class _Step(NamedTuple):
    seconds: float
    update_seconds: float
    passes: int
    pace_after: float
    busy_seconds: float


class _Measured(NamedTuple):
    """On one rank."""

    steps: list[_Step]
    startup_peak: int
    steady_peak: int


def _without_checkpoints(engine: Engine) -> None:
    def load(method: Any) -> Any:
        # Loading the module alone is how a script gets its first weights.
        return lambda *args, **kwargs: method(*args, **kwargs) if kwargs.get("load_module_only") else (None, None)

    WrappedMethod(engine, "load_checkpoint", load)
    WrappedMethod(engine, "save_checkpoint", lambda _: lambda *args, **kwargs: True)
    WrappedMethod(engine, "export", lambda _: lambda *args, **kwargs: None)


def _without_tensorboard() -> None:
    """The other trackers have a variable for this."""
    for name in ("torch.utils.tensorboard.writer", "tensorboardX.writer"):
        if module := sys.modules.get(name):
            module.FileWriter.add_event = lambda *args, **kwargs: None


def _checksum_of_weights(engine: Engine) -> float:
    """The same on any mesh."""
    firsts = [torch.zeros((), dtype=torch.float64, device="cpu")]

    def note(shard: Shard, values: Tensor) -> None:
        if shard.is_original and not shard.start and not shard.part:
            firsts.append(values[:1].cpu().double().abs().sum())

    engine.for_each_shard(note, "weight")
    return float(engine.sum_over_ranks(torch.stack(firsts).sum().to(engine.device)))


class Probe:
    """One for each call of `zerofit.initialize`. That of the first engine with an optimizer measures."""

    def __init__(self, spec: TrialSpec, base: Config) -> None:
        self._spec, self._base = spec, base
        settings = settings_of(base)
        if spec.candidate:
            settings = with_candidate(base, spec.candidate, spec.batches, swap_folder_for(base, spec))
        self.config = validate({key: value for key, value in settings.items() if key not in _WRITE_FILES}, base.source)
        self._survey: Survey | None = None
        self._gauge = Gauge()
        self._profile: Profile | None = None
        self._warm_up = base.autotuning.start_profile_step
        self._last_step = self._warm_up + (spec.timed_steps or base.autotuning.timed_steps)
        self._steps: list[_Step] = []
        self._step_began = self._update_seconds = self._busy_before = self._pace = 0.0
        self._passes = self._startup_peak = 0
        self._losses: list[float | None] = []
        self._input_hooks = ExitStack()

    def inspect(self, config: Config, sizing: Sizing, capacity: Capacity, world: World) -> None:
        others = list(Registry.of(world).models.values())
        self._gauge = gauge_for(world.device)
        if self._spec.memory_limit:
            self._gauge.enforce(self._spec.memory_limit)
        if not sizing.reaches or any(model.updater for model in others):
            return
        parts = [(sizing, sizing.plan(config)), *((replace(sizing, reaches={}), model.plan) for model in others)]
        self._surveyor = Surveyor(self._base, config, self._spec, parts, world)
        self._survey = self._surveyor.survey(capacity, self._gauge)
        if world.rank == 0:
            report(0, survey=self._survey)

    def attach(self, engine: Engine) -> None:
        _without_checkpoints(engine)
        turn_off_trainers_saves()
        _without_tensorboard()
        self._engine = engine
        if not self._survey:
            return self._report(has_other_engines=True)
        model, splitter = insides_of(engine).model, insides_of(engine).splitter
        self._control = model.control
        if splitter:  # or it would measure another size than the candidate's
            splitter.smallest = splitter.size
        engine.watch_phases(self._watch, "backward", "update")
        engine.add_step_observer(self._after_step)
        hook = ModuleHook(self._note_input, boundary=False)
        for module in filter(takes_hooks, engine.module.modules()):  # a script may call a part, and not the model
            self._input_hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        for method, finding in (("dataloader", "uses_loader"), ("train_batch", "uses_train_batch")):
            self._report_call(method, finding)
        self._startup_peak = self._gauge.peak()
        self._report(weights_checksum=_checksum_of_weights(engine))
        self._gauge.reset_peak()
        self._step_began = self._gauge.now()

    def _report(self, **findings: Any) -> None:
        if self._engine.rank == 0:
            report(0, **findings)

    def _report_call(self, name: str, finding: str) -> None:
        def first_call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
            wrapper.remove()
            self._report(**{finding: True})
            return method(*args, **kwargs)

        wrapper = WrappedMethod(self._engine, name, lambda method: functools.partial(first_call, method))

    def _note_input(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled() and (tensors := [each for each in tensors_in((args, kwargs), 5) if each.dim()]):
            self._input_hooks.close()
            largest = max(tensors, key=Tensor.numel)
            self._report(fed=InputSize(len(largest), largest.numel()))

    def _take_the_pace(self) -> None:
        """Before the update, since after it the new weights travel in the background. The step's clocks stop."""
        start, busy = self._gauge.now(), time.thread_time()
        self._pace = self._gauge.pace(start - self._step_began)
        self._step_began += self._gauge.now() - start
        self._busy_before += time.thread_time() - busy

    @contextmanager
    def _watch(self, phase: Phase) -> Iterator[None]:
        if phase == "update" and not self._profile:
            self._take_the_pace()
        start = self._gauge.now() if phase == "update" else 0
        yield
        if phase == "update":
            self._update_seconds = self._gauge.now() - start
        else:
            self._passes += 1
            if self._profile:
                self._profile.after_backward()

    def _after_step(self, engine: Engine) -> None:
        _without_tensorboard()  # again, since the script may have imported it only now
        # A step that fp16 skips has no update, and makes no optimizer state.
        if engine.global_steps - engine.skipped_steps > len(self._steps):
            seconds = self._gauge.now() - self._step_began
            busy = time.thread_time() - self._busy_before
            self._steps.append(_Step(seconds, self._update_seconds, self._passes, self._pace, busy))
            loss = engine.get_global_grad_norm() if engine.step_loss is None else engine.step_loss
            self._losses.append(loss if loss is not None and math.isfinite(loss) else None)
            self._report(steps_made=len(self._steps), losses=self._losses[:_COMPARED_STEPS])
        if self._profile and self._profile.is_traced:
            for findings in self._profile.measure():
                self._report(**findings)
            self._end()
        if len(self._steps) == self._last_step and not self._profile:
            self._report(timing=(timing := self._timing()))
            if not self._spec.profile or engine.config.pipeline.stages > 1:  # its passes cannot be replayed
                self._end()
            assert self._survey
            self._profile = Profile(
                engine,
                self._survey,
                self._surveyor,
                self._spec.memory_limit,
                self._gauge,
                statistics.median(timing.paces),
            )
        self._passes, self._step_began, self._busy_before = 0, self._gauge.now(), time.thread_time()

    def _timing(self) -> Timing:
        mine = _Measured(self._steps[self._warm_up - 1 :], self._startup_peak, self._gauge.peak())
        measured = self._control.all_gather("the trial", mine).values()
        by_rank = [[_Step(*fields) for fields in each.steps] for each in measured]
        by_step = list(zip(*by_rank, strict=True))
        paces, timed = [max(step.pace_after for step in ranks) for ranks in by_step], by_step[1:]
        return Timing(
            steps=[statistics.mean(step.seconds for step in ranks) for ranks in timed],
            updates=[min(step.update_seconds for step in ranks) for ranks in timed],  # the others also waited
            passes=statistics.median_high(ranks[0].passes for ranks in timed),
            paces=list(map(statistics.mean, itertools.pairwise(paces))),
            busy=min(statistics.median(max(step.busy_seconds / step.seconds for step in ranks) for ranks in timed), 1),
            startup_peak=max(each.startup_peak for each in measured),
            steady_peak=max(each.steady_peak for each in measured),
        )

    def _end(self) -> NoReturn:
        """Not by an exception, or the script's `finally` and its exit handlers might save a half-trained model."""
        self._control.barrier("the end of the trial")
        if self._profile:
            report(self._engine.rank, **self._profile.trace_variants())
        sys.stdout.flush()
        os._exit(0)
