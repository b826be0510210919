"""The planner's rows for one model and one mesh: each sharding, micro-batch size and choice of recomputation."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from zerofit.autotuning.activations import Load
from zerofit.autotuning.candidates import Candidate, Sharding
from zerofit.autotuning.cost_models.memory_model import activation_bytes, slack_bytes
from zerofit.autotuning.settings import candidate_in, mesh_in, with_sharding
from zerofit.config import Config
from zerofit.config.activations import count_recomputed
from zerofit.config.loading import validate
from zerofit.config.zero import lowest_stage
from zerofit.engine.build.sizing import Sizing
from zerofit.optim.kinds import state_bytes
from zerofit.parallel.pipeline.schedule import Schedule
from zerofit.planner.hardware import Hardware
from zerofit.planner.model import dequantised_bytes
from zerofit.planner.passes import TracedPass
from zerofit.planner.speed import Demand, step_seconds
from zerofit.zero.plan.memory_plan import BOUNCE_RING_BYTES, Plan
from zerofit.zero.plan.traffic import BetweenHosts, Move, traffic_of

# CUDA's context, the libraries' workspaces and NCCL's buffers.
RUNTIME_BYTES = 2 * 2**30
_MICRO_BATCHES = (1, 2, 4, 8)
# Micro-batches for each stage of a pipeline, where the config has no batch size.
_USUAL_ROUNDS = 4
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
    pipeline_sizes: tuple[int, ...] = ()
    """Numbers of stages; by default the config's."""
    hardware: Hardware | None = None
    """Without it nothing is timed."""
    as_configured: bool = False
    images: tuple[tuple[int, ...], ...] = ()
    """The width and the height of each that a sample has."""

    @property
    def configured(self) -> Candidate:
        return candidate_in(self.config, self.ranks, self.ranks_per_host)

    @property
    def recomputed_fraction(self) -> float:
        """In the rows that recompute."""
        return (self.as_configured and self.configured.recomputation) or 1.0


@dataclass(frozen=True)
class Row:
    """Bytes of one rank. In a pipeline, the memory is that of the fullest stage, and the traffic the mean."""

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
    pipeline_stages: int = 1
    fullest_stage: int = 0
    sent_between_stages: int = 0
    """Activations and their gradients, beside the others: an estimate."""
    idle_share: float = 0.0
    """Of a step, if the stages are equal and sending takes no time."""
    step_seconds: float | None = None
    tokens_per_second: float | None = None
    """Of all ranks. Samples, where those are not tokens."""
    mfu: float | None = None
    """These three are estimates, for given hardware."""
    demands: tuple[Demand, ...] = field(default=(), repr=False)
    """One for each pipeline stage."""

    @property
    def peak(self) -> int:
        return sum(self.device.values())

    @property
    def state(self) -> int:
        return self.peak - sum(self.device.get(kind, 0) for kind in ("activations", "runtime", "freed_gradients"))

    @property
    def is_offloaded(self) -> bool:
        return self.offload_optimizer != "none" or self.offload_param != "none"

    @property
    def candidate(self) -> Candidate:
        sharding = Sharding(self.stage, self.offload_optimizer, self.offload_param, shard_size=self.shard_size)
        return Candidate(sharding, self.micro_batch, self.accumulation, float(self.recomputation))

    def describe(self, what: object) -> str:
        stages = f"{self.pipeline_stages} pipeline stages, " * (self.pipeline_stages > 1)
        return stages + f"tensor size {self.tensor_size}, " * (self.tensor_size > 1) + str(what)


def _splits(config: Config, ranks: int) -> list[tuple[int, int]]:
    """With a global batch in the config, the accumulation follows from it."""
    sizes, stages = config.batch_sizes(ranks), config.pipeline.stages
    if not config.train_batch_size:
        accumulation = config.gradient_accumulation_steps or (_USUAL_ROUNDS * stages if stages > 1 else 1)
        return [(micro, accumulation) for micro in sorted({*_MICRO_BATCHES, sizes.micro or 1})]
    share = config.train_batch_size // (ranks // config.ranks_per_batch)
    config.check_micro_batches(share)
    micros = {*_MICRO_BATCHES, config.train_micro_batch_size_per_gpu or 1}
    return [(micro, share // micro) for micro in sorted(micros) if not share % micro and share // micro >= stages]


def _shardings(sizing: Sizing, config: Config) -> list[Sharding]:
    """Beside the config's own groups, those of one host."""
    shape, per_host = sizing.mesh_shape(config), (sizing.ranks_per_host or 0) // config.tensor_parallel.size
    sizes = filter(shape.allows_smaller_shard, dict.fromkeys((shape.shard, per_host)))
    grouped = (replace(each, shard_size=size) for size in sizes for each in _SHARDINGS)
    return [*_SHARDINGS, *(each for each in grouped if each.stage and not each.uses_disk)]


class _Stage:
    """A rank of one pipeline stage, or any rank without a pipeline, under one sharding."""

    def __init__(self, scenario: Scenario, sizing: Sizing, plan: Plan, sharding: Sharding) -> None:
        self._scenario, self._plan, self._sharding = scenario, plan, sharding
        self._tiers: dict[str, Counter[str]] = {tier: Counter() for tier in ("device", "host", "disk")}
        for (kind, tier), count in sizing.bytes_of(plan).items():
            self._tiers[tier][kind] += count
        self._tiers["device"] += Counter(dequantised=dequantised_bytes(plan))
        widths = state_bytes(sizing.reaches, plan.policy.bf16_moments)
        self._traffic = traffic_of(plan, widths, has_host_tier=True)
        per_host = scenario.ranks_per_host and max(scenario.ranks_per_host // plan.mesh.tensor, 1)
        self._between_hosts = BetweenHosts(plan, widths, per_host) if per_host else None

    def row(self, micro: int, schedule: Schedule, traced: TracedPass, *, recomputes: bool) -> Row:
        scenario, sharding, stage, passes = self._scenario, self._sharding, self._plan.stage, schedule.micro_batches
        share = traced.stages.share_of_blocks(stage) if traced.stages else 1
        samples = micro * passes * share
        moved = {move: self._traffic.in_a_step(move, passes) for move in _MOVES}
        if schedule.puts_off_weights(stage):  # each half of backward reduces
            moved["reduce"] += passes * self._traffic.per_pass["reduce"]
        to_stages = {
            peer: size * micro * passes for peer, size in (traced.stages.sent(stage) if traced.stages else {}).items()
        }
        to_experts, offloaded_traffic = int(traced.sent_to_experts * samples), int(traced.moved * samples)

        to_disk = scenario.config.activation_checkpointing.offload.device == "nvme"
        in_flight = schedule.most_in_flight(stage) / schedule.per_stage
        offloaded = Counter(activations=int(traced.offloaded * micro * share * in_flight))
        bounce = Counter(activations=BOUNCE_RING_BYTES * bool(traced.offloaded))
        device = {**self._tiers["device"], **self._activations(traced, schedule, micro, recomputes=recomputes)}
        host = {**self._tiers["host"], **+(bounce if to_disk else offloaded)}
        sent_in_group, leaving = int(traced.sent * samples), self._leaving_the_host(passes, to_experts, to_stages)
        of_state = self._between_hosts.in_a_step(passes, 0) if self._between_hosts else 0
        mesh = self._plan.mesh
        group_leaves = mesh.tensor * mesh.sequence_size > (scenario.ranks_per_host or scenario.ranks)
        demand = Demand(
            work=traced.work.total.times(traced.work.share_of_stage(share, is_last=stage == mesh.pipeline - 1)),
            micro_batch=micro,
            passes=passes,
            traffic=self._traffic,
            group=self._plan.ranks,
            to_other_hosts=of_state,
            activations_sent=sent_in_group + to_experts + sum(to_stages.values()),
            activations_to_other_hosts=(leaving or 0) - of_state + sent_in_group * group_leaves,
            activations_to_host=offloaded_traffic,
            activations_to_disk=offloaded_traffic * to_disk,
            updates_on_host=self._plan.policy.update_tier == "host",
        )
        return Row(
            stage=sharding.stage,
            offload_optimizer=sharding.offload_optimizer,
            offload_param=sharding.offload_param,
            shard_size=sharding.shard_size,
            tensor_size=self._plan.mesh.tensor,
            micro_batch=micro,
            accumulation=passes,
            recomputation=recomputes,
            device=device,
            host=host,
            disk={**self._tiers["disk"], **(+offloaded if to_disk else Counter())},
            traffic_per_step={
                "network": moved["gather"] + moved["reduce"] + moved["between"],
                "host": moved["host"] + offloaded_traffic,
                "disk": moved["disk"] + offloaded_traffic * to_disk,
            },
            sent_to_other_hosts=leaving,
            sent_in_tensor_group=sent_in_group + to_experts,
            fits=sum(device.values()) <= scenario.device_memory
            and sum(host.values()) <= (scenario.host_memory or 2**63),
            pipeline_stages=schedule.stages,
            fullest_stage=stage,
            sent_between_stages=sum(to_stages.values()),
            idle_share=schedule.idle_share,
            demands=(demand,),
        )

    def _activations(self, traced: TracedPass, schedule: Schedule, micro: int, *, recomputes: bool) -> dict[str, int]:
        sharded, load = self._plan.policy.shard_gradients, Load(micro)  # the trace has what is kept or offloaded
        recomputed = count_recomputed(self._scenario.recomputed_fraction * recomputes, len(self._plan.units) - 1)
        if not traced.activations:
            return {"activations": 0, "runtime": RUNTIME_BYTES}
        if traced.stages:
            live, of_one_pass = traced.stages.peak(schedule, self._plan.stage, load, sharded=sharded)
            working_set = min(of_one_pass, traced.activations.peak(load, -1, sharded=False))
            return {"activations": live, "runtime": RUNTIME_BYTES + int(slack_bytes(working_set, "cuda"))}
        freed = self._plan.freed_gradient_bytes() if schedule.micro_batches == 1 else 0
        live = traced.activations.peak(load, recomputed, sharded=sharded)
        saved = live - traced.activations.peak(load, recomputed, sharded=sharded, freed=freed)
        taken = activation_bytes(traced.activations, load, recomputed, sharded=sharded, device="cuda")
        not_at_the_peak = {"freed_gradients": -saved} if saved else {}
        return {"activations": live, **not_at_the_peak, "runtime": RUNTIME_BYTES + int(taken) - live}

    def _leaving_the_host(self, passes: int, to_experts: int, to_stages: dict[int, int]) -> int | None:
        if not (self._between_hosts and (per_host := self._scenario.ranks_per_host)):
            return None
        size, own = self._plan.mesh.per_stage, self._plan.stage

        def share_apart(peer: int) -> float:
            return sum((own * size + at) // per_host != (peer * size + at) // per_host for at in range(size)) / size

        leaving = sum(sent * share_apart(peer) for peer, sent in to_stages.items())
        return self._between_hosts.in_a_step(passes, to_experts) + int(leaving)


def _over_stages(rows: list[Row]) -> Row:
    def mean(values: Iterator[int | None]) -> int:
        return round(statistics.mean(value or 0 for value in values))

    fullest = max(rows, key=lambda row: row.peak)
    return replace(
        fullest,
        host=max((row.host for row in rows), key=lambda kinds: sum(kinds.values())),
        disk=max((row.disk for row in rows), key=lambda kinds: sum(kinds.values())),
        traffic_per_step={key: mean(row.traffic_per_step[key] for row in rows) for key in fullest.traffic_per_step},
        sent_to_other_hosts=None
        if fullest.sent_to_other_hosts is None
        else mean(row.sent_to_other_hosts for row in rows),
        sent_in_tensor_group=mean(row.sent_in_tensor_group for row in rows),
        sent_between_stages=mean(row.sent_between_stages for row in rows),
        fits=all(row.fits for row in rows),
        demands=tuple(demand for row in rows for demand in row.demands),
    )


def _timed(row: Row, scenario: Scenario, plain: TracedPass) -> Row:
    if not (scenario.hardware and plain.activations):
        return row
    seconds = max(step_seconds(demand, scenario.hardware) for demand in row.demands) / (1 - row.idle_share)
    samples = row.micro_batch * row.accumulation
    tokens = scenario.sample_shape[0] if scenario.takes_tokens else 1
    flops = samples * plain.work.model_flops / row.pipeline_stages
    return replace(
        row,
        step_seconds=seconds,
        tokens_per_second=tokens * samples * (scenario.ranks // scenario.config.ranks_per_batch) / seconds,
        mfu=flops / seconds / (scenario.hardware.gpu.tflops * 1e12),
    )


def _rows(
    scenario: Scenario,
    sizing: Sizing,
    base: Plan,
    passes: Sequence[TracedPass],
    sharding: Sharding,
    splits: Sequence[tuple[int, Schedule]],
) -> Iterator[Row]:
    config = scenario.config
    sharding = replace(sharding, unsharded_units=config.zero_optimization.unsharded_units, mesh=mesh_in(config))
    plan = sizing.replan(base, validate(with_sharding(config, sharding, "."), config.source))
    stages = [_Stage(scenario, sizing, replace(plan, stage=at), sharding) for at in range(plan.mesh.pipeline)]
    for micro, schedule in splits:
        for recomputes in [scenario.configured.recomputation > 0] if scenario.as_configured else [False, True]:
            rows = [stage.row(micro, schedule, passes[recomputes], recomputes=recomputes) for stage in stages]
            yield _timed(_over_stages(rows), scenario, passes[0])


def _configured_row(scenario: Scenario, sizing: Sizing, base: Plan, passes: Sequence[TracedPass]) -> Row:
    """For "auto" it does as the engine: the lowest stage whose state fits, and the largest micro-batch that fits."""
    config, own = scenario.config, scenario.configured
    sizes, stages = [own.micro_batch or 1], [own.sharding.stage]
    if config.splits_batches:
        sizes = [size for size in range(own.samples // config.pipeline.stages, 1, -1) if not own.samples % size] + [1]
    if "stage" in config.zero_optimization.unfilled:
        stages = list(range(lowest_stage(own.sharding.offload_optimizer, own.sharding.offload_param), 4))
    config.check_micro_batches(own.samples // sizes[-1])
    splits = [(size, Schedule.of(config.pipeline, own.samples // size)) for size in sizes]
    for stage in stages:
        rows = list(_rows(scenario, sizing, base, passes, replace(own.sharding, stage=stage), splits))
        if rows[0].state <= scenario.device_memory:
            break
    return next((row for row in rows if row.fits), rows[-1])


def rows_of(scenario: Scenario, sizing: Sizing, base: Plan, passes: Sequence[TracedPass]) -> list[Row]:
    """`passes` has one without recomputation, and one with."""
    if scenario.as_configured:
        return [_configured_row(scenario, sizing, base, passes)]
    config = scenario.config
    splits = [(micro, Schedule.of(config.pipeline, number)) for micro, number in _splits(config, scenario.ranks)]
    return [row for each in _shardings(sizing, config) for row in _rows(scenario, sizing, base, passes, each, splits)]
