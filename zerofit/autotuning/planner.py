"""`zerofit plan`: what each stage, tier and micro-batch size would take on GPUs that need not be there."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from zerofit.autotuning.candidates import Candidate, Sharding, with_sharding
from zerofit.autotuning.findings import Activations
from zerofit.autotuning.memory_model import activation_bytes
from zerofit.autotuning.planned_model import build_model, trace_activations
from zerofit.config import Config
from zerofit.config.loading import validate
from zerofit.engine.sizing import Sizing
from zerofit.errors import ZerofitError, summarize
from zerofit.optim.combined import parts_of
from zerofit.optim.factory import build_optimizer
from zerofit.optim.kinds import reach_of, state_bytes
from zerofit.zero.plan import Plan
from zerofit.zero.traffic import traffic_of

USUAL_SETTINGS = {"bf16": {"enabled": True}, "optimizer": {"type": "AdamW"}}
# CUDA's context, the libraries' workspaces and NCCL's buffers.
RUNTIME_BYTES = 2 * 2**30
_MICRO_BATCHES = (1, 2, 4, 8)
_SHARDINGS = (
    *map(Sharding, range(4)),
    Sharding(2, "cpu"),
    Sharding(3, "cpu"),
    Sharding(3, "cpu", "cpu"),
    Sharding(3, "nvme"),
    Sharding(3, "nvme", "nvme"),
)


@dataclass(frozen=True)
class Question:
    model: str
    ranks: int
    device_memory: int
    host_memory: int | None
    sample_shape: tuple[int, ...]
    takes_tokens: bool
    config: Config


@dataclass(frozen=True)
class Row:
    """Bytes of one rank."""

    stage: int
    offload_optimizer: str
    offload_param: str
    micro_batch: int
    accumulation: int
    recomputation: bool
    device: dict[str, int]
    """By kind. The activations and the runtime are estimates."""
    host: dict[str, int]
    disk: dict[str, int]
    traffic_per_step: dict[str, int]
    """Sent to other ranks, copied to and from the host, and read from and written to the disk."""
    fits: bool

    @property
    def candidate(self) -> Candidate:
        sharding = Sharding(self.stage, self.offload_optimizer, self.offload_param)
        return Candidate(sharding, self.micro_batch, self.accumulation, float(self.recomputation))


@dataclass(frozen=True)
class Answer:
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
    share = config.train_batch_size // ranks
    micros = {*_MICRO_BATCHES, config.train_micro_batch_size_per_gpu or 1}
    return [(micro, share // micro) for micro in sorted(micros) if not share % micro]


def _rows(question: Question, sizing: Sizing, base: Plan, activations: Activations | None) -> Iterator[Row]:
    blocks = len(base.units) - 1
    for sharding in _SHARDINGS:
        plan = sizing.replan(base, validate(with_sharding(question.config, sharding, "."), question.config.source))
        tiers: dict[str, Counter[str]] = {tier: Counter() for tier in ("device", "host", "disk")}
        for (kind, tier), count in sizing.bytes_of(plan).items():
            tiers[tier][kind] += count
        state = tiers["device"].total()
        traffic = traffic_of(plan, state_bytes(sizing.reaches, plan.policy.bf16_moments), has_host_tier=True)
        for micro, accumulation in _splits(question.config, question.ranks):
            moved = {move: traffic.in_a_step(move, accumulation) for move in ("gather", "reduce", "host", "disk")}
            for recomputes in (False, True):
                peak, sharded = state + RUNTIME_BYTES, plan.policy.shard_gradients
                if activations:
                    peak += int(
                        activation_bytes(activations, micro, blocks * recomputes, sharded=sharded, device="cuda").value
                    )
                yield Row(
                    stage=sharding.stage,
                    offload_optimizer=sharding.offload_optimizer,
                    offload_param=sharding.offload_param,
                    micro_batch=micro,
                    accumulation=accumulation,
                    recomputation=recomputes,
                    device={**tiers["device"], "activations": peak - state - RUNTIME_BYTES, "runtime": RUNTIME_BYTES},
                    host=dict(tiers["host"]),
                    disk=dict(tiers["disk"]),
                    traffic_per_step={
                        "network": moved["gather"] + moved["reduce"],
                        "host": moved["host"],
                        "disk": moved["disk"],
                    },
                    fits=peak <= question.device_memory and tiers["host"].total() <= (question.host_memory or 2**63),
                )


def _preference(row: Row) -> tuple[object, ...]:
    """A rule of thumb, since nothing is timed: no offload, then no recomputation, then the least traffic a sample."""
    traffic, samples = row.traffic_per_step, row.micro_batch * row.accumulation
    offload = bool(traffic["disk"]), bool(traffic["host"])
    return *offload, row.recomputation, sum(traffic.values()) / samples, -row.micro_batch, sum(row.device.values())


def answer(question: Question) -> Answer:
    model, config, notes = build_model(question.model), question.config, []
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ZerofitError(f"--model {question.model} has no trainable parameter.")
    if unfilled := [key for key in config.unfilled_keys() if key.endswith(".enabled")]:
        notes.append(f'"auto" is taken as off for {", ".join(unfilled)}.')
    if not config.optimizer:
        notes.append(f"{config.source} names no optimizer, so this is for AdamW.")
    section = config.optimizer or validate(USUAL_SETTINGS, config.source).optimizer
    assert section
    reaches = {part: reach_of(part) for part in parts_of(build_optimizer(section, model, trainable))}
    sizing = Sizing(model, reaches, question.ranks)
    plan, activations = sizing.plan(config), None
    try:
        activations = trace_activations(plan, config, question.sample_shape, tokens=question.takes_tokens)
    except Exception as error:
        why = summarize(error).splitlines()[0]
        notes.append(f"Activations are NOT counted, because the model did not run on fake tensors. {why}")
    rows = list(_rows(question, sizing, plan, activations))
    return Answer(
        parameters=sum(parameter.numel() for parameter in model.parameters()),
        trainable_parameters=sum(parameter.numel() for parameter in trainable),
        rows=rows,
        recommended=min((row for row in rows if row.fits), key=_preference, default=None) if activations else None,
        estimated=["activations", "runtime"],
        notes=notes,
    )
