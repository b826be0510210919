"""What `zerofit plan` prints: the answer, a few alternatives, and on request the whole table."""

import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace

from zerofit.config import load_config
from zerofit.errors import size_text, some_of
from zerofit.planner.advice import least_gpu, least_ranks_without_offload
from zerofit.planner.rows import RUNTIME_BYTES, Row
from zerofit.planner.table import Planner, PlanTable, ranked

_ALTERNATIVES = 3
_HEADER = (
    "micro-|||master,||activa-|device|recom-|on|on|sent to|to other|to and from|".split("|"),
    "batch|weights|grads|optim.|pool|tions*|total*|puted*|host|disk|ranks|hosts|host, disk|fits".split("|"),
)
_COLUMNS = ("weights,replicated", "gradients", "master,optimizer", "pool,whole tensors,dequantised", "activations")
_FOOTNOTE = """\
GiB for each rank. The traffic is that of one optimizer step.
* Estimated: activations are traced on fake tensors, and the totals include {runtime} for CUDA and NCCL, and the
  allocator's slack. "recomputed" is the total with every block recomputed. Activations that are offloaded, or sent in
  a tensor-, sequence- or expert-parallel group, are traced too. All else is the engine's own plan."""


def _gib(*counts: int) -> str:
    return f"{sum(counts) / 2**30:,.{1 if sum(counts) >= 10 * 2**30 else 2}f}" if sum(counts) else "-"


def _cells(plain: Row, recomputed: Row) -> tuple[str, ...]:
    def of(*kinds: str) -> str:
        return _gib(*(plain.device.get(kind, 0) for kind in kinds))

    traffic = recomputed.traffic_per_step
    return (
        f"{plain.micro_batch} x {plain.accumulation}" + f", {plain.idle_share:.0%} idle" * (plain.pipeline_stages > 1),
        *(of(*kinds.split(",")) for kinds in _COLUMNS),
        *(_gib(*tier.values()) for tier in (plain.device, recomputed.device, recomputed.host, recomputed.disk)),
        _gib(traffic["network"], plain.sent_in_tensor_group, plain.sent_between_stages),
        "?" if plain.sent_to_other_hosts is None else _gib(plain.sent_to_other_hosts),
        f"{_gib(traffic['host'])}, {_gib(traffic['disk'])}",
        "yes" if plain.fits else "if recomputed" if recomputed.fits else "no",
    )


def _speed_cells(plain: Row, recomputed: Row) -> tuple[str, ...]:
    row = recomputed if recomputed.fits and not plain.fits else plain
    if row.step_seconds is None:
        return "?", "?", "?"
    return f"{row.step_seconds:.3g}", f"{row.tokens_per_second:,.0f}", f"{row.mfu:.0%}"


def _table(rows: list[Row], unit: str) -> Iterator[str]:
    pairs = list(zip(rows[::2], rows[1::2], strict=True))
    lines: list[Sequence[str]] = [*_HEADER, *(_cells(*pair) for pair in pairs)]
    if is_timed := any(row.step_seconds for row in rows):
        speeds = [("step,", unit, ""), ("s*", "/s*", "MFU*"), *(_speed_cells(*pair) for pair in pairs)]
        lines = [(*cells[:-1], *speed, cells[-1]) for cells, speed in zip(lines, speeds, strict=True)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    texts = ("  " + "  ".join([*map(str.rjust, cells[:-1], widths), cells[-1]]).rstrip() for cells in lines)
    yield from itertools.islice(texts, len(_HEADER))
    for title, group in itertools.groupby(rows[::2], _sharding_of):
        yield title
        yield from (next(texts) for _ in group)
    yield "\n" + _FOOTNOTE.format(runtime=size_text(RUNTIME_BYTES))
    if is_timed:
        yield 'In a row that fits "if recomputed", the speed is with recomputation.'
    if any(row.pipeline_stages > 1 for row in rows):
        yield "In a pipeline, the memory is that of the fullest stage, and the traffic is the mean over the stages."


def _sharding_of(row: Row) -> str:
    return row.describe(row.candidate.sharding)


def _figures(row: Row, unit: str) -> str:
    parts = [f"about {size_text(row.peak)} on each GPU"]
    parts += [
        f"{size_text(sum(kinds.values()))} {at}"
        for at, kinds in (("on the host", row.host), ("on disk", row.disk))
        if kinds
    ]
    if row.step_seconds is not None:
        parts += [f"{row.step_seconds:.3g} s a step", f"{row.tokens_per_second:,.0f} {unit}/s", f"{row.mfu:.0%} MFU"]
    return ", ".join(parts)


def _recommendation(planner: Planner, planned: PlanTable, best: Row, unit: str) -> Iterator[str]:
    yield f"It fits. Start with {best.describe(best.candidate)}: {_figures(best, unit)}. As a config:\n"
    yield json.dumps(settings := planner.settings_for(best), indent=2, default=str)
    if open_keys := load_config(settings).keys_to_fill():
        yield (
            f'\nTrainer fills in "auto" for {some_of(open_keys)}. Give it the batch sizes and the precision above. '
            "For your own loop, write those keys' values in."
        )
    if best.is_offloaded and (ranks := least_ranks_without_offload(planner)) > planner.scenario.ranks:
        yield f"\n{ranks:,} such GPUs would need no offload."
    best_of_each = {_sharding_of(row): row for row in reversed(ranked(planned.rows))}
    others = [row for row in ranked(planned.rows) if row is not best and best_of_each[_sharding_of(row)] is row]
    if others:
        yield "\nThese fit too:"
        yield from (f"  {row.describe(row.candidate)}: {_figures(row, unit)}" for row in others[:_ALTERNATIVES])


def _shortfall(planner: Planner, planned: PlanTable) -> Iterator[str]:
    least = min(row.peak for row in planned.rows)
    yield f"Nothing fits. The most frugal row takes about {size_text(least)} on each GPU."
    if least > planner.scenario.device_memory:
        yield (
            f"The smallest known GPU with that much is {name}."
            if (name := least_gpu(least))
            else "No known GPU has that much."
        )
        yield 'Activations shrink with a shorter sample, or with "tiling" or "sequence_parallel_size" in --config.'
    else:
        yield "The rows that the GPUs could hold need more --host-memory."
    if ranks := least_ranks_without_offload(planner):
        yield f"It would fit on {ranks:,} such GPUs."


def lines_of(planner: Planner, planned: PlanTable, *, with_table: bool) -> Iterator[str]:
    scenario = planner.scenario
    unit = "tokens" if scenario.takes_tokens else "samples"
    yield (
        f"{scenario.model}: {planned.parameters:,} parameters, {planned.trainable_parameters:,} trainable, "
        f"on {scenario.ranks:,} x {size_text(scenario.device_memory)}\n"
    )
    if scenario.as_configured:
        (row,) = planned.rows
        verdict = "It fits" if planned.recommended else "The state alone fits" if row.fits else "It does not fit"
        setting = replace(row.candidate, recomputation=scenario.configured.recomputation)
        yield f"{verdict} with {row.describe(setting)}: {_figures(row, unit)}."
    elif planned.recommended:
        yield from _recommendation(planner, planned, planned.recommended, unit)
    elif not any(row.fits for row in planned.rows):
        yield from _shortfall(planner, planned)
    else:  # without the activations there is no answer, but the state's bytes still tell something
        with_table = True
    yield from ["", *planned.notes] if planned.notes else ()
    if with_table:
        yield from ["", *_table(planned.rows, unit)]
    elif not scenario.as_configured:
        yield "\n--table shows every stage, tier and micro-batch size."
