"""`zerofit plan`: what each stage, tier and micro-batch size would take on GPUs that need not be there."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from zerofit.autotuning.settings import candidate_in, with_candidate
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.tracing.fake_pass import compute_as_plain_layers
from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.engine.build import coverage, low_precision
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.step.precision import compute_dtype
from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face.planning import published_dtype, quantise, with_lora
from zerofit.low_precision import packed
from zerofit.optim.combined import parts_of
from zerofit.optim.factory import build_optimizer
from zerofit.optim.kinds import reach_of
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.planner.model import build_model
from zerofit.planner.passes import TracedPass, trace_passes
from zerofit.planner.rows import Row, Scenario, rows_of
from zerofit.planner.samples import Samples
from zerofit.planner.speed import SOURCE

_SPEEDS = ("step_seconds", "tokens_per_second", "mfu")
USUAL_SETTINGS = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
_SWAP_FOLDER = "/a/local/folder"
_MOST_IDLE, _SMALL_GAIN = 0.2, 0.02


@dataclass(frozen=True)
class PlanTable:
    parameters: int
    trainable_parameters: int
    rows: list[Row]
    recommended: Row | None
    estimated: list[str]
    notes: list[str]


def _preference(row: Row) -> tuple[object, ...]:
    """A rule of thumb, where nothing is timed: no offload, then no recomputation, then no pipeline that idles much,
    then the least traffic a sample."""
    traffic, samples = row.traffic_per_step, row.micro_batch * row.accumulation / row.tensor_size / row.pipeline_stages
    offload = bool(traffic["disk"]), row.offload_param != "none", bool(traffic["host"])
    sent = sum(traffic.values()) + row.sent_in_tensor_group + row.sent_between_stages
    # A byte between hosts costs about as much as ten inside one.
    cost = (sent + 9 * (row.sent_to_other_hosts or 0)) / samples
    return *offload, row.recomputation, row.idle_share > _MOST_IDLE, cost, -row.micro_batch, row.peak


def ranked(rows: list[Row]) -> list[Row]:
    """Those that fit, the best first. An estimate is too coarse to choose a fiddlier one for a small gain. The disk and
    offloaded weights are last resorts: their speed is not fitted, and often comes only from a larger batch."""
    fitting = sorted((row for row in rows if row.fits), key=_preference)
    fastest = max((row.tokens_per_second or 0 for row in fitting), default=0)

    def order(row: Row) -> tuple[bool, bool, float]:
        speed = min(row.tokens_per_second or 0, fastest * (1 - _SMALL_GAIN))
        return bool(row.disk), row.offload_param != "none", -speed

    return sorted(fitting, key=order)


def _cuts_of(plan: PipelinePlan, config: Config) -> str:
    sizes = ", ".join(str(len(plan.blocks_of(number))) for number in range(len(plan.starts)))
    return f'With {plan.stages} pipeline stages under "{config.pipeline.schedule}", the runs of blocks have {sizes}.'


def _with_stages(config: Config, stages: int) -> Config:
    section = (settings_of(config).get("pipeline") or {}) | {"stages": stages}
    return validate(settings_of(config) | {"pipeline": section}, config.source)


def _with_tensor_size(config: Config, size: int) -> Config:
    section = {
        key: value for key, value in (settings_of(config).get("tensor_parallel") or {}).items() if key != "autotp_size"
    }
    return validate(settings_of(config) | {"tensor_parallel": section | {"size": size}}, config.source)


def _model_of(scenario: Scenario) -> tuple[nn.Module, list[str]]:
    """With notes."""
    model = build_model(scenario.model)
    notes = quantise(model, scenario.quantisation)
    if scenario.lora_rank:
        model = with_lora(model, scenario.lora_rank, scenario.lora_targets)
    elif any(map(packed.parts_of, model.parameters())) and not hasattr(model, "peft_config"):
        notes.append("Quantised weights are frozen, so this trains only the others. For QLoRA, add --lora-rank.")
    low_precision.unwrap_trainable(model)
    low_precision.convert_to_fp8(model, scenario.config, None)
    compute_as_plain_layers(model)
    return model, notes


def _with_precision(config: Config, model: nn.Module, notes: list[str]) -> Config:
    """Trainer fills in "auto" from its arguments, which usually follow the type that the model was published in."""
    open_keys = [name for name in ("bf16", "fp16") if "enabled" in getattr(config, name).unfilled]
    if not open_keys or compute_dtype(config):
        return config
    stored = {torch.bfloat16: "bf16", torch.float16: "fp16"}.get(published_dtype(model))
    chosen = stored if stored in open_keys else open_keys[0]
    notes.append(f'"auto" is taken as on for {chosen}.enabled.')
    settings = {"bf16" if key == "bfloat16" else key: value for key, value in settings_of(config).items()}
    sections = {name: settings[name] | {"enabled": name == chosen} for name in open_keys}
    return validate(settings | sections, config.source)


class Planner:
    """Owns one model and its traces, which serve for any number of ranks."""

    def __init__(self, scenario: Scenario) -> None:
        self._model, self._notes = _model_of(scenario)
        config = _with_precision(scenario.config, self._model, self._notes)
        self.scenario = replace(scenario, config=config)
        self._trainable = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        if not self._trainable:
            raise ZerofitError(f"--model {scenario.model} has no trainable parameter.")
        if unfilled := [key for key in config.unfilled_keys() if key.endswith(".enabled")]:
            self._notes.append(f'"auto" is taken as off for {", ".join(unfilled)}.')
        if not config.optimizer:
            self._notes.append(f"{config.source} names no optimizer, so this is for AdamW.")
        section = config.optimizer or validate(USUAL_SETTINGS, config.source).optimizer
        assert section
        optimizer = build_optimizer(section, self._model, self._trainable)
        self._reaches = {part: reach_of(part) for part in parts_of(optimizer)}
        self._samples = Samples(self.scenario, self._model, self._notes)
        self._traces: dict[object, tuple[TracedPass, TracedPass]] = {}

    def table(self, **changes: Any) -> PlanTable:
        """For the scenario, with these fields changed."""
        scenario, notes = replace(self.scenario, **changes), list(self._notes)
        config = scenario.config
        configs = [_with_tensor_size(config, size) for size in scenario.tensor_sizes] or [config]
        configs = [_with_stages(each, stages) for stages in scenario.pipeline_sizes for each in configs] or configs
        found = [self._rows_for(replace(scenario, config=each), notes) for each in configs]
        rows, is_counted = [row for its, _ in found for row in its], all(counted for _, counted in found)
        is_timed = bool(scenario.hardware) and is_counted
        return PlanTable(
            parameters=sum(packed.shape_of(parameter).numel() for parameter in self._model.parameters()),
            trainable_parameters=sum(parameter.numel() for parameter in self._trainable),
            rows=rows,
            recommended=next(iter(ranked(rows)), None) if is_counted else None,
            estimated=["activations", "runtime", "sent_in_tensor_group", "sent_between_stages", *_SPEEDS * is_timed],
            notes=list(dict.fromkeys(notes + [SOURCE] * is_timed)),
        )

    def settings_for(self, row: Row) -> dict[str, Any]:
        """The scenario's config, changed to that row."""
        config, scenario = self.scenario.config, self.scenario
        config = _with_tensor_size(config, row.tensor_size) if scenario.tensor_sizes else config
        config = _with_stages(config, row.pipeline_stages) if scenario.pipeline_sizes else config
        folder = str(config.zero_optimization.swap_folder or _SWAP_FOLDER)
        own, chosen = candidate_in(config, scenario.ranks, scenario.ranks_per_host), row.candidate
        sharding = replace(chosen.sharding, unsharded_units=own.sharding.unsharded_units, mesh=own.mesh)
        candidate = replace(
            own,
            sharding=sharding,
            micro_batch=row.micro_batch,
            accumulation=row.accumulation,
            recomputation=chosen.recomputation,
        )
        return with_candidate(config, candidate, scenario.ranks // config.ranks_per_batch, folder)

    def _rows_for(self, scenario: Scenario, notes: list[str]) -> tuple[list[Row], bool]:
        """For the config's mesh. Gives whether the activations are counted."""
        config, per_host = scenario.config, scenario.ranks_per_host
        sizing = Sizing(
            self._model, self._reaches, scenario.ranks, needs_inbox=scenario.over_gloo, ranks_per_host=per_host
        )
        blueprint = Blueprint.of(sizing, config)
        sizing, plan = blueprint.sizing, blueprint.plan
        notes += coverage.of_tensor_plan(self._model, blueprint.tensor_plan, config)
        if (key := (scenario.sample_shape, config.tensor_parallel.size, config.pipeline.stages)) not in self._traces:
            try:
                self._traces[key] = trace_passes(
                    blueprint, self._samples.of(scenario.sample_shape), scenario.recomputed_fraction
                )
            except Exception as error:
                why = summarize(error).splitlines()[0]
                notes.append(f"Activations are NOT counted, because the model did not run on fake tensors. {why}")
        if sizing.pipeline:
            notes.append(_cuts_of(sizing.pipeline, config))
        passes = self._traces.get(key, (TracedPass(), TracedPass()))
        return rows_of(scenario, sizing, plan, passes), key in self._traces


def make_table(scenario: Scenario) -> PlanTable:
    return Planner(scenario).table()
