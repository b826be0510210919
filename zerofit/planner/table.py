"""`zerofit plan`: what each stage, tier and micro-batch size would take on GPUs that need not be there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch import nn

from zerofit.autotuning.candidates import Candidate, Sharding, with_sharding
from zerofit.autotuning.cost_models.memory_model import activation_bytes
from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.engine.build import coverage, low_precision
from zerofit.engine.build.expert_parallel import plan_experts
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.build.tensor_parallel import check_optimizers
from zerofit.errors import ZerofitError, summarize
from zerofit.integrations.hugging_face import tensor_parallel as hugging_face_plans
from zerofit.integrations.hugging_face.planning import quantise, with_lora
from zerofit.low_precision import packed
from zerofit.optim.combined import parts_of
from zerofit.optim.factory import build_optimizer
from zerofit.optim.kinds import Reaches, reach_of, state_bytes
from zerofit.parallel.plan import make_tensor_plan
from zerofit.planner.fake_model import build_model, compute_as_plain_layers, dequantised_bytes
from zerofit.planner.passes import TracedPass, trace_passes
from zerofit.zero.plan.memory_plan import BOUNCE_BYTES, RING_BUFFERS, Plan
from zerofit.zero.plan.traffic import BetweenHosts, Move, traffic_of

USUAL_SETTINGS = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
# CUDA's context, the libraries' workspaces and NCCL's buffers.
RUNTIME_BYTES = 2 * 2**30
_MICRO_BATCHES = (1, 2, 4, 8)
_MOVES: tuple[Move, ...] = ("gather", "reduce", "between", "host", "disk")
_SHARDINGS = (
    *map(Sharding, range(4)),
    Sharding(2, "cpu"),
    Sharding(3, "cpu"),
    Sharding(3, "cpu", "cpu"),
    Sharding(3, "nvme"),
    Sharding(3, "nvme", "nvme"),
)


@dataclass(frozen=True)
class Scenario:
    model: str
    ranks: int
    device_memory: int
    host_memory: int | None
    sample_shape: tuple[int, ...]
    takes_tokens: bool
    config: Config
    ranks_per_host: int | None = None
    tensor_sizes: tuple[int, ...] = ()
    """By default the config's."""
    over_gloo: bool = False
    quantisation: str | None = None
    """By default the model's own config says."""
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    """By default all linear layers but the head."""


@dataclass(frozen=True)
class Row:
    """Bytes of one rank."""

    stage: int
    offload_optimizer: str
    offload_param: str
    shard_size: int | None
    """None is all data-parallel ranks."""
    tensor_size: int
    micro_batch: int
    accumulation: int
    recomputation: bool
    device: dict[str, int]
    """By kind. The activations and the runtime are estimates."""
    host: dict[str, int]
    disk: dict[str, int]
    traffic_per_step: dict[str, int]
    """Sent to other ranks, copied to and from the host, and read from and written to the disk."""
    sent_to_other_hosts: int | None
    """Of the first of those."""
    sent_in_tensor_group: int
    """Activations, also in a sequence-parallel or expert-parallel group, beside the first of those: an estimate."""
    fits: bool

    @property
    def candidate(self) -> Candidate:
        sharding = Sharding(self.stage, self.offload_optimizer, self.offload_param, shard_size=self.shard_size)
        return Candidate(sharding, self.micro_batch, self.accumulation, float(self.recomputation))

    def describe(self, what: object) -> str:
        return f"tensor size {self.tensor_size}, " * (self.tensor_size > 1) + str(what)


@dataclass(frozen=True)
class PlanTable:
    parameters: int
    trainable_parameters: int
    rows: list[Row]
    recommended: Row | None
    estimated: list[str]
    notes: list[str]


def _splits(config: Config, ranks: int) -> list[tuple[int, int]]:
    """With a global batch in the config, the accumulation follows from it."""
    sizes = config.batch_sizes(ranks)
    if not config.train_batch_size:
        return [(micro, sizes.accumulation) for micro in sorted({*_MICRO_BATCHES, sizes.micro or 1})]
    share = config.train_batch_size // (ranks // config.ranks_per_batch)
    micros = {*_MICRO_BATCHES, config.train_micro_batch_size_per_gpu or 1}
    return [(micro, share // micro) for micro in sorted(micros) if not share % micro]


def _shardings(sizing: Sizing, config: Config) -> list[Sharding]:
    """Beside the config's own groups, those of one host."""
    shape, per_host = sizing.mesh_shape(config), (sizing.ranks_per_host or 0) // config.tensor_parallel.size
    sizes = filter(shape.allows_smaller_shard, dict.fromkeys((shape.shard, per_host)))
    grouped = (replace(each, shard_size=size) for size in sizes for each in _SHARDINGS)
    return [*_SHARDINGS, *(each for each in grouped if each.stage and not each.uses_disk)]


def _activations(traced: TracedPass, micro: int, recomputed: int, *, sharded: bool) -> dict[str, int]:
    if not traced.activations:
        return {"activations": 0, "runtime": RUNTIME_BYTES}
    live = traced.activations.peak(micro, recomputed, sharded=sharded)
    taken = activation_bytes(traced.activations, micro, recomputed, sharded=sharded, device="cuda").value
    return {"activations": live, "runtime": RUNTIME_BYTES + int(taken) - live}


def _rows(scenario: Scenario, sizing: Sizing, base: Plan, passes: Sequence[TracedPass]) -> Iterator[Row]:
    blocks, tensor_size = len(base.units) - 1, scenario.config.tensor_parallel.size
    per_host = scenario.ranks_per_host and max(scenario.ranks_per_host // tensor_size, 1)
    to_disk = scenario.config.activation_checkpointing.offload.device == "nvme"
    for sharding in _shardings(sizing, scenario.config):
        plan = sizing.replan(base, validate(with_sharding(scenario.config, sharding, "."), scenario.config.source))
        tiers: dict[str, Counter[str]] = {tier: Counter() for tier in ("device", "host", "disk")}
        for (kind, tier), count in sizing.bytes_of(plan).items():
            tiers[tier][kind] += count
        tiers["device"] += Counter(dequantised=dequantised_bytes(plan))
        widths = state_bytes(sizing.reaches, plan.policy.bf16_moments)
        traffic = traffic_of(plan, widths, has_host_tier=True)
        between_hosts = BetweenHosts(plan, widths, per_host) if per_host else None
        for micro, accumulation in _splits(scenario.config, scenario.ranks):
            moved, samples = {move: traffic.in_a_step(move, accumulation) for move in _MOVES}, micro * accumulation
            for recomputes, traced in zip((False, True), passes, strict=True):
                in_pass = _activations(traced, micro, blocks * recomputes, sharded=plan.policy.shard_gradients)
                device, offloaded = {**tiers["device"], **in_pass}, Counter(activations=traced.offloaded * micro)
                bounce = Counter(activations=RING_BUFFERS * BOUNCE_BYTES * bool(traced.offloaded))
                host = {**tiers["host"], **+(bounce if to_disk else offloaded)}
                to_experts = traced.sent_to_experts * samples
                fits_host = sum(host.values()) <= (scenario.host_memory or 2**63)
                yield Row(
                    stage=sharding.stage,
                    offload_optimizer=sharding.offload_optimizer,
                    offload_param=sharding.offload_param,
                    shard_size=sharding.shard_size,
                    tensor_size=tensor_size,
                    micro_batch=micro,
                    accumulation=accumulation,
                    recomputation=recomputes,
                    device=device,
                    host=host,
                    disk={**tiers["disk"], **(+offloaded if to_disk else Counter())},
                    traffic_per_step={
                        "network": moved["gather"] + moved["reduce"] + moved["between"],
                        "host": moved["host"] + traced.moved * samples,
                        "disk": moved["disk"] + traced.moved * samples * to_disk,
                    },
                    sent_to_other_hosts=between_hosts.in_a_step(accumulation, to_experts) if between_hosts else None,
                    sent_in_tensor_group=int(traced.sent * samples) + to_experts,
                    fits=sum(device.values()) <= scenario.device_memory and fits_host,
                )


def _preference(row: Row) -> tuple[object, ...]:
    """A rule of thumb, since nothing is timed: no offload, then no recomputation, then the least traffic a sample."""
    traffic, samples = row.traffic_per_step, row.micro_batch * row.accumulation / row.tensor_size
    offload, sent = (bool(traffic["disk"]), bool(traffic["host"])), sum(traffic.values()) + row.sent_in_tensor_group
    # A byte between hosts costs about as much as ten inside one.
    cost = (sent + 9 * (row.sent_to_other_hosts or 0)) / samples
    return *offload, row.recomputation, cost, -row.micro_batch, sum(row.device.values())


def _rows_for(scenario: Scenario, model: nn.Module, reaches: Reaches, notes: list[str]) -> tuple[list[Row], bool]:
    """For the config's tensor-parallel size. Gives whether the activations are counted."""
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
    )
    plan, long, passes = sizing.plan(config), LongSequences.of(model, config), (TracedPass(), TracedPass())
    try:
        passes = trace_passes(plan, tensor_plan, expert_plan, long, scenario.sample_shape, tokens=scenario.takes_tokens)
    except Exception as error:
        why = summarize(error).splitlines()[0]
        notes.append(f"Activations are NOT counted, because the model did not run on fake tensors. {why}")
    return list(_rows(scenario, sizing, plan, passes)), passes[0].activations is not None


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
    found = [_rows_for(replace(scenario, config=each), model, reaches, notes) for each in configs]
    rows, is_counted = [row for its, _ in found for row in its], all(counted for _, counted in found)
    return PlanTable(
        parameters=sum(packed.shape_of(parameter).numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        rows=rows,
        recommended=min((row for row in rows if row.fits), key=_preference, default=None) if is_counted else None,
        estimated=["activations", "runtime", "sent_in_tensor_group"],
        notes=notes,
    )
