"""`zerofit plan`: what each stage, tier and micro-batch size would take on GPUs that need not be there."""

from dataclasses import dataclass, replace

from torch import nn

from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.engine.build import coverage, low_precision
from zerofit.engine.build.expert_parallel import plan_experts
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.engine.build.pipeline import plan_pipeline
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.build.tensor_parallel import check_optimizers
from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face import tensor_parallel as hugging_face_plans
from zerofit.integrations.hugging_face.planning import quantise, with_lora
from zerofit.low_precision import packed
from zerofit.optim.combined import parts_of
from zerofit.optim.factory import build_optimizer
from zerofit.optim.kinds import Reaches, reach_of
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.parallel.plan import make_tensor_plan
from zerofit.planner.fake_model import build_model, compute_as_plain_layers
from zerofit.planner.passes import TracedPass, trace_passes
from zerofit.planner.rows import Row, Scenario, rows_of

USUAL_SETTINGS = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
_MOST_IDLE = 0.2


@dataclass(frozen=True)
class PlanTable:
    parameters: int
    trainable_parameters: int
    rows: list[Row]
    recommended: Row | None
    estimated: list[str]
    notes: list[str]


def _preference(row: Row) -> tuple[object, ...]:
    """A rule of thumb, since nothing is timed: no offload, then no recomputation, then no pipeline that idles much,
    then the least traffic a sample."""
    traffic, samples = row.traffic_per_step, row.micro_batch * row.accumulation / row.tensor_size / row.pipeline_stages
    offload = bool(traffic["disk"]), bool(traffic["host"])
    sent = sum(traffic.values()) + row.sent_in_tensor_group + row.sent_between_stages
    # A byte between hosts costs about as much as ten inside one.
    cost = (sent + 9 * (row.sent_to_other_hosts or 0)) / samples
    return *offload, row.recomputation, row.idle_share > _MOST_IDLE, cost, -row.micro_batch, sum(row.device.values())


def _rows_for(scenario: Scenario, model: nn.Module, reaches: Reaches, notes: list[str]) -> tuple[list[Row], bool]:
    """For the config's mesh. Gives whether the activations are counted."""
    config = scenario.config
    tensor_plan = make_tensor_plan(model, config.tensor_parallel, 0, hugging_face_plans)
    check_optimizers(tensor_plan, reaches, config)
    notes += [note for note in coverage.of_tensor_plan(model, tensor_plan, config) if note not in notes]
    expert_plan = plan_experts(model, config, reaches, scenario.ranks, 0)
    sizing = Sizing(
        model,
        reaches,
        scenario.ranks,
        needs_inbox=scenario.over_gloo,
        ranks_per_host=scenario.ranks_per_host,
        splits={**tensor_plan.splits, **expert_plan.splits},
        pipeline=plan_pipeline(model, config, reaches),
    )
    plan, long, passes = sizing.plan(config), LongSequences.of(model, config), (TracedPass(), TracedPass())
    try:
        plans = plan, tensor_plan, expert_plan, long, sizing.pipeline
        passes = trace_passes(*plans, scenario.sample_shape, tokens=scenario.takes_tokens)
    except Exception as error:
        why = summarize(error).splitlines()[0]
        notes.append(f"Activations are NOT counted, because the model did not run on fake tensors. {why}")
    if sizing.pipeline and (note := _cuts_of(sizing.pipeline, config)) not in notes:
        notes.append(note)
    return list(rows_of(scenario, sizing, plan, passes)), passes[0].activations is not None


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


def make_table(scenario: Scenario) -> PlanTable:
    (model, notes), config = _model_of(scenario), scenario.config
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ZerofitError(f"--model {scenario.model} has no trainable parameter.")
    if unfilled := [key for key in config.unfilled_keys() if key.endswith(".enabled")]:
        notes.append(f'"auto" is taken as off for {", ".join(unfilled)}.')
    if not config.optimizer:
        notes.append(f"{config.source} names no optimizer, so this is for AdamW.")
    section = config.optimizer or validate(USUAL_SETTINGS, config.source).optimizer
    assert section
    reaches = {part: reach_of(part) for part in parts_of(build_optimizer(section, model, trainable))}
    configs = [_with_tensor_size(config, size) for size in scenario.tensor_sizes] or [config]
    configs = [_with_stages(each, stages) for stages in scenario.pipeline_sizes for each in configs] or configs
    found = [_rows_for(replace(scenario, config=each), model, reaches, notes) for each in configs]
    rows, is_counted = [row for its, _ in found for row in its], all(counted for _, counted in found)
    return PlanTable(
        parameters=sum(packed.shape_of(parameter).numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        rows=rows,
        recommended=min((row for row in rows if row.fits), key=_preference, default=None) if is_counted else None,
        estimated=["activations", "runtime", "sent_in_tensor_group", "sent_between_stages"],
        notes=notes,
    )
