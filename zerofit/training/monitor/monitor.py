"""`engine.monitor`: a step observer that makes a record every so many steps.

It stays cheap by timing the phases of only the step that ends in a record.
"""

import functools
import resource
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.engine import Engine
from zerofit.training.monitor import deepspeed_tags
from zerofit.training.monitor.console import lines_of
from zerofit.training.monitor.expert_load import ExpertLoad
from zerofit.training.monitor.flops import FlopCount, peak_tflops
from zerofit.training.monitor.sinks import Record, Sink, Write, openers_of, warn_of_failure
from zerofit.training.monitor.stopwatch import PARTS, Stopwatch
from zerofit.training.monitor.trace import ProfilerTrace
from zerofit.training.monitor.wandb_sink import WandbSink


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self.latest: Record = {}
        """The last record, on every rank."""
        self._engine, self._config = engine, engine.config
        self._sinks: list[Sink | WandbSink] = []
        self._deepspeeds_sinks: list[Sink | WandbSink] = []
        """Those that DeepSpeed has too, and that also get its tags."""
        self._exits, self._is_on = ExitStack(), False
        self._seen: Counter[str] = Counter()
        self._seen_before_count: Counter[str] = Counter()
        self._since = time.perf_counter()
        self._is_paused = False
        self._stopwatch: Stopwatch | None = None
        self._flop_count: FlopCount | None = None
        self._flops_per_unit: float | None = None
        self._trace: ProfilerTrace | None = None
        self._expert_load = ExpertLoad(engine)
        config, section = engine.config, engine.config.monitor
        breaks_down = config.wall_clock_breakdown or config.memory_breakdown
        self._print_every = config.steps_per_print or (section.every_steps if breaks_down else None)
        self._counts_flops = config.flops_profiler.enabled or bool(section.peak_tflops)
        self._records = section.enabled or "every_steps" in section.model_fields_set or self._counts_flops
        for name, opener in openers_of(config).items() if engine.optimizer else ():
            self._add(functools.partial(Sink, name, opener), is_deepspeeds=name != "jsonl_monitor")
        if config.wandb.enabled and engine.optimizer:
            self._add(functools.partial(WandbSink, config.wandb), is_deepspeeds=True)
        if section.trace_steps and engine.rank in section.trace_ranks:
            self._trace = ProfilerTrace(engine)
        if self._records or self._print_every or section.trace_steps:
            self._turn_on()

    def add_sink(self, write: Write) -> None:
        """Call it on every rank. On rank 0, `write(step, record)` gets each record, on a thread of its own."""
        self._add(lambda: Sink(getattr(write, "__qualname__", "a sink"), lambda: nullcontext(write)))

    def log(self, values: Mapping[str, SupportsFloat]) -> None:
        """Writes rank 0's values to the sinks, under the current step."""
        for sink in self._sinks:
            sink.put(self._engine.global_steps, {str(name): float(value) for name, value in values.items()})

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The time inside, such as an evaluation's, counts neither for the throughput nor for the breakdown."""
        was_paused, self._is_paused, start = self._is_paused, True, time.perf_counter()
        try:
            with self._stopwatch.charging(None) if self._stopwatch else nullcontext():
                yield
        finally:
            self._is_paused = was_paused
            self._since += 0 if was_paused else time.perf_counter() - start

    def close(self) -> None:
        self._exits.close()
        for part in (self._stopwatch, self._flop_count):
            if part:
                part.remove()
        self._with_trace(ProfilerTrace.close)
        for sink in self._sinks:
            sink.close()

    def _add(self, make: Callable[[], Sink | WandbSink], *, is_deepspeeds: bool = False) -> None:
        self._records = True
        if not self._engine.rank:
            self._sinks.append(sink := make())
            if is_deepspeeds:
                self._deepspeeds_sinks.append(sink)
        self._turn_on()

    def _turn_on(self) -> None:
        engine = self._engine
        if engine.optimizer and not self._is_on:
            self._is_on = True
            self._exits.callback(engine.add_step_observer(self._after_step))
            self._exits.callback(engine.watch_phases(lambda _: self.paused(), "checkpoint"))
            self._exits.enter_context(engine.register_forward_pre_hook(self._count_inputs, with_kwargs=True))
        if self._is_on:
            self._before_step()

    def _count_inputs(self, _engine: Any, args: Any, kwargs: Any) -> None:
        if self._is_paused or not torch.is_grad_enabled():
            return
        leaves = torch_internals.tree_leaves((kwargs.get("input_ids"), args, kwargs))
        if first := next(([leaf] for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), None):
            is_text = first[0].dim() == 2 and first[0].dtype in (torch.int32, torch.int64)
            self._seen.update(samples=len(first[0]), tokens=first[0].numel() * is_text)

    def _prints(self, step: int) -> bool:
        return bool(self._print_every) and not step % (self._print_every or 1)

    def _is_due(self, step: int) -> bool:
        return self._prints(step) or (self._records and not step % self._config.monitor.every_steps)

    def _units(self, seen: Mapping[str, float]) -> float:
        """What a step's FLOPs grow with."""
        return seen["tokens"] or seen["samples"] or seen["steps"]

    def _before_step(self) -> None:
        engine, step = self._engine, self._engine.global_steps + 1
        if self._is_due(step) and not self._stopwatch:
            self._stopwatch = Stopwatch(engine)
        if self._counts_flops and step >= self._config.flops_profiler.profile_step:
            self._counts_flops, self._flop_count, self._seen_before_count = False, FlopCount(engine), +self._seen
        self._with_trace(lambda trace: trace.before_step(engine))

    def _with_trace(self, action: Callable[[ProfilerTrace], None]) -> None:
        try:
            if self._trace:
                action(self._trace)
        except Exception as error:
            self._trace = None
            warn_of_failure("the trace", error)

    def _after_step(self, engine: Engine) -> None:
        self._seen["steps"] += 1
        stopwatch, self._stopwatch = self._stopwatch, None
        times = stopwatch.stop() if stopwatch else None
        if self._flop_count:
            self._finish_counting(self._flop_count)
        if self._is_due(engine.global_steps):
            self.latest = self._record(times)
            self.log(self.latest)
            for sink in self._deepspeeds_sinks:
                for point in deepspeed_tags.points_of(engine, self.latest, stopwatch.by_phase if stopwatch else {}):
                    sink.put(*point)
            if self._prints(engine.global_steps):
                self._show("the console", lines_of(self._config, engine.global_steps, self.latest))
        self._before_step()

    def _show(self, name: str, text: str, file: str | None = None) -> None:
        try:
            if not self._engine.rank:
                Path(file).expanduser().write_text(text + "\n") if file else print(text, flush=True)
        except OSError as error:
            warn_of_failure(name, error)

    def _finish_counting(self, count: FlopCount) -> None:
        self._flop_count, section = None, self._config.flops_profiler
        count.remove()
        self._flops_per_unit = count.by_phase.total() / self._units(self._seen - self._seen_before_count)
        if section.enabled:
            self._show("the FLOPs report", count.report(section, self._engine.global_steps), section.output_file)

    def _record(self, times: dict[str, float] | None) -> Record:
        engine, now = self._engine, time.perf_counter()
        seen, seconds, self._seen, self._since = self._seen, now - self._since, Counter(), now
        flops = None if self._flops_per_unit is None else self._flops_per_unit * self._units(seen)
        ranks = engine.gather_from_ranks({"seen": seen, "seconds": seconds, "times": times, "flops": flops})
        seconds, copies = max(rank["seconds"] for rank in ranks), engine.world_size // engine.data_parallel_size
        copies *= self._config.pipeline.per_stage  # each virtual stage calls the engine
        assert engine.optimizer
        record = {} if engine.step_loss is None else {"loss": engine.step_loss}
        record |= {
            "lr": float(engine.optimizer.param_groups[0]["lr"]),
            "gradient_norm": engine.get_global_grad_norm() or 0.0,
            "loss_scale": engine.loss_scale,
            "skipped_steps": engine.skipped_steps,
            "time/step": seconds / seen["steps"],
        }
        for name in ("samples", "tokens"):
            if count := sum(rank["seen"].get(name, 0) for rank in ranks):
                record[f"{name}_per_second"] = count / copies / seconds
        if flops is not None:
            total = sum(rank["flops"] for rank in ranks)
            record |= {
                "flops_per_step": total / seen["steps"],
                "tflops_per_device": total / len(ranks) / seconds / 1e12,
            }
            if peak := peak_tflops(self._config, engine.device):
                record["mfu"] = record["tflops_per_device"] / peak
        record |= self._expert_load.take()
        memory = _memory_of(engine) if self._records or self._config.memory_breakdown else {}
        return record | (_breakdown([rank["times"] for rank in ranks]) if times else {}) | memory


def _breakdown(by_rank: list[dict[str, float]]) -> Record:
    """The slowest rank is the one that the others wait for: it spends the most outside communication."""
    own = [sum(times.values()) - times["communication"] for times in by_rank]
    means = {f"time/{part}": statistics.fmean(times[part] for times in by_rank) for part in PARTS}
    return means | {"slowest_rank": own.index(max(own)), "time/slowest_rank_lag": max(own) - statistics.median_low(own)}


def _memory_of(engine: Engine) -> Record:
    sizes: Counter[str] = Counter()
    for row in engine.memory_report().rows:
        sizes[f"memory/{row.kind}" if row.tier == "device" else f"memory/{row.kind}_on_{row.tier}"] += row.measured
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return {
        **sizes,
        "memory/peak": torch.cuda.max_memory_allocated(engine.device) if engine.device.type == "cuda" else on_host,
    }
