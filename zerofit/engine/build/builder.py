"""From a model and a config to an engine."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer

from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.sequencer import Needs
from zerofit.comm.world import START_UP, World
from zerofit.config import Config
from zerofit.config.mesh import Axes
from zerofit.device import CPU, open_device
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.blocks.compiling import check_backend
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.memory_formats import ChannelsLastInput, channels_last_convolutions
from zerofit.engine.blocks.recomputation import RecomputationOptions
from zerofit.engine.build import coverage, expert_parallel, low_precision, pipeline, placement, tensor_parallel
from zerofit.engine.build.capacity import Capacity, capacity_of
from zerofit.engine.build.checks import check_model, check_ranks_agree, check_takes_hooks
from zerofit.engine.build.long_sequences import LongSequences, open_pages
from zerofit.engine.build.optimizers import (
    OptimizerSource,
    SchedulerSource,
    is_the_configs,
    make_optimizer,
    make_scheduler,
)
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.engine import Engine
from zerofit.engine.notices import say_once
from zerofit.engine.step.precision import LossScaler
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face import tensor_parallel as hugging_face_plans
from zerofit.integrations.hugging_face import weights as hugging_face_weights
from zerofit.integrations.hugging_face.hub_kernels import keep_wrappers
from zerofit.integrations.hugging_face.recomputation import recomputes_itself
from zerofit.ops.kernels import Kernels, load_kernels, ops_are_off
from zerofit.ops.toolchain import OpUnavailable
from zerofit.optim.combined import parts_of
from zerofit.optim.kinds import Reach, reach_of
from zerofit.parallel.expert.plan import ExpertPlan
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.parallel.plan import TensorPlan, make_tensor_plan
from zerofit.parallel.sequence.split import SequenceGroup
from zerofit.zero.build import ModelBuilder, Optimization
from zerofit.zero.init.initial_values import InitialValues, StoredValues
from zerofit.zero.model import ShardedModel
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.registry import Registry
from zerofit.zero.storage.pages import Pages
from zerofit.zero.storage.stores import Tiers

Inspector = Callable[[Config, Sizing, Capacity, World], None]
"""Runs on every rank, just before anything is allocated."""


def _agree_on_kernels(world: World, policy: Policy, notices: list[str]) -> Kernels | None:
    """All ranks use them or none does: the fallback rounds differently, and replicas must not drift apart."""
    kernels, reason = None, None
    try:
        kernels = load_kernels(CPU if policy.update_tier == "host" else world.device)
    except OpUnavailable as error:
        reason = str(error)
    reasons = {rank: why for rank, why in world.control.all_gather(START_UP, reason).items() if why}
    if not reasons:
        return kernels
    if not ops_are_off():
        rank, why = next(iter(reasons.items()))
        notices.append(f"using PyTorch's slower operations in place of the compiled ops. On rank {rank}: {why}")
    return None


def _notices(config: Config, optimizer: OptimizerSource, lr_scheduler: SchedulerSource) -> list[str]:
    notices = config.notices()
    for key, argument, given in (("optimizer", "optimizer", optimizer), ("scheduler", "lr_scheduler", lr_scheduler)):
        if given is not None and getattr(config, key):
            notices.append(f"{config.source}: `{key}` is not used, because `{argument}` was passed.")
    if config.scheduler and optimizer is None and config.optimizer is None:
        notices.append(f"{config.source}: `scheduler` is not used, because there is no optimizer.")
    if config.scheduler and config.scheduler.type == "ReduceLROnPlateau" and lr_scheduler is None:
        notices.append(f"{config.source}: ReduceLROnPlateau acts only when you call engine.lr_scheduler.step(metric).")
    if config.checkpoint.dir and optimizer is None and config.optimizer is None:
        notices.append(f"{config.source}: `checkpoint.dir` is not used, because there is no optimizer.")
    return notices


@dataclass
class _Prepared:
    """All that is decided before the model is touched."""

    config: Config
    """With its stage."""
    plan: Plan
    tensor_plan: TensorPlan
    expert_plan: ExpertPlan
    pipeline_plan: PipelinePlan | None
    optimization: Optimization | None
    values: InitialValues
    tiers: Tiers
    long_sequences: LongSequences
    activation_pages: Pages | None


def _settle_weights(
    model: nn.Module, config: Config, weights: Path | None, world: World, *, may_untie: bool
) -> StoredValues | None:
    """Afterwards the model has the parameters and the layers that it will train with."""
    init_shards, stored = Registry.of(world).init_shards, None
    low_precision.unwrap_trainable(model, init_shards)
    with world.refusing_on_all_ranks() if weights else nullcontext():
        if weights:
            stored = hugging_face_weights.stored_values(model, weights, may_untie=may_untie)
        low_precision.pack_weights(model, stored, config, world.device, init_shards)
    low_precision.convert_to_fp8(model, config, world.device)
    return stored


def _prepare(
    model: nn.Module,
    config: Config,
    optimizer: Optimizer | None,
    stored: StoredValues | None,
    world: World,
    inspect: Inspector | None,
    shard_axes: Mapping[str, Axes],
    notices: list[str],
) -> _Prepared:
    """Whatever can be refused is refused here, on all ranks, while the model still has its values."""
    device = open_device(world.device)
    check_ranks_agree(world, model, config, optimizer)
    neighbours, hosts_are_alike = world.count_neighbours()
    section = config.tensor_parallel
    tensor_plan = make_tensor_plan(model, section, world.rank % section.size, hugging_face_plans)
    notices += coverage.of_tensor_plan(model, tensor_plan, config)
    long_sequences = LongSequences.of(model, config)
    reaches = {part: reach_of(part) for part in parts_of(optimizer)} if optimizer else {}
    expert_plan = expert_parallel.plan_experts(model, config, reaches, world.size, world.rank)
    sizing = Sizing(
        model,
        reaches,
        world.size,
        world.rank,
        has_host_tier=device.has_host_tier,
        can_share=world.device.type == "cpu",
        needs_inbox=world.transport.needs_inbox,
        ranks_per_host=neighbours if hosts_are_alike else None,
        splits={**tensor_plan.splits, **expert_plan.splits},
        shard_axes=shard_axes,
        pipeline=pipeline.plan_pipeline(model, config, reaches),
    )
    if optimizer:
        pipeline.check_batch(config, world.size)
    for part, reach in reaches.items():
        if reach is Reach.MODEL and world.size > 1:
            name = type(part).__name__
            notices.append(f"{name} may couple its tensors, so rank 0 alone holds its state and computes its update.")
    placement.check_optimizers(sizing.policy(config), reaches, config.source)
    tensor_parallel.check_optimizers(tensor_plan, reaches, config)

    capacity = capacity_of(sizing, config, world, device, neighbours)
    if "stage" in config.zero_optimization.unfilled:
        config = placement.with_lowest_stage(config, sizing, capacity, world)
        notices.append(f"{config.source}: stage {config.zero_optimization.stage} is the lowest whose state fits.")
    check_takes_hooks(model, config)
    plan = sizing.plan(config)
    notices += coverage.of_sharding(plan, config)
    placement.check_groups(plan, reaches, config.source)
    if inspect:
        inspect(config, sizing, capacity, world)
    placement.check_fit(plan, config, sizing, capacity, world)

    optimization = None
    if optimizer:
        optimization = Optimization(optimizer, reaches, _agree_on_kernels(world, plan.policy, notices))
    seed = world.control.all_gather(START_UP, 0 if world.rank else torch.initial_seed())[0]
    with world.refusing_on_all_ranks():
        values = InitialValues(model, stored, world.device, hugging_face_weights, seed)
        tiers = placement.open_tiers(plan, config, reaches, device)
        pages = None
        if config.activation_checkpointing.offload.device != "none":
            pages = open_pages(config, open_device(world.device))  # with streams of its own, since it has a thread
    plans = plan, tensor_plan, expert_plan, sizing.pipeline
    return _Prepared(config, *plans, optimization, values, tiers, long_sequences, pages)


def _change_modules(
    changes: ModuleChanges, model: ShardedModel, prepared: _Prepared, convolutions: list[nn.Module], notices: list[str]
) -> None:
    """Each wraps those before it, so a block that is recomputed runs its compiled and split code again."""
    config = prepared.config
    low_precision.change_layers(model.table.module, changes)
    weight_gradients = pipeline.split_backward(model, config, changes)
    for convolution in convolutions:
        changes.add(convolution.register_forward_pre_hook(ChannelsLastInput()))
    if prepared.tensor_plan.styles:
        with model.weight_sync.guards_off():  # the guard of a split weight goes under that of a resharded one
            tensor_parallel.split_layers(
                model.table.module, prepared.tensor_plan, model.mesh, model.world.device, changes
            )
    sequence_group = SequenceGroup(model.mesh.sequence)
    if prepared.expert_plan.layers:
        order = expert_parallel.split_experts(model, prepared.expert_plan, config, changes)
        sequence_group = SequenceGroup(model.mesh.sequence, order.serve_sequence_group)
    prepared.long_sequences.apply(changes, sequence_group, model.world.device)
    if config.compile and config.compile.is_on:
        changes.compile(config.compile)
    section = config.activation_checkpointing
    fraction = section.fraction * section.enabled
    if not changes.recompute(fraction) and fraction:
        notices.append(f"{config.source}: activation_checkpointing does nothing, since the model has no blocks.")
    if section.offload.device != "none" and not fraction and not recomputes_itself(model.table.module):
        notices.append(
            f"{config.source}: activations are offloaded only from what the script recomputes, since "
            "activation_checkpointing.enabled is not true."
        )
    if prepared.pipeline_plan:
        pipeline.make_stage(model, prepared.pipeline_plan, config, changes, weight_gradients)
    for handle in keep_wrappers(model.table.module):
        changes.add(handle)


def build_engine(
    model: nn.Module,
    config: Config,
    optimizer: OptimizerSource,
    lr_scheduler: SchedulerSource,
    weights: Path | None,
    inspect: Inspector | None = None,
    shard_axes: Mapping[str, Axes] | None = None,
) -> Engine:
    """Call it on every rank. `shard_axes` has, by name, the units that get another group of ranks than the usual."""
    if unfilled := config.keys_to_fill():
        raise ConfigError(
            f'{config.source}: {", ".join(unfilled)} {"is" if len(unfilled) == 1 else "are"} still "auto". '
            "Write the values in, or leave the keys out to get their defaults."
        )
    if config.compile and config.compile.is_on:
        check_backend(config.compile, config.source)
    notices = _notices(config, None if is_the_configs(optimizer) else optimizer, lr_scheduler)
    splits_activations = config.tensor_parallel.size * config.sequence_parallel_size > 1
    needs = Needs(config.communication.exchange_intents, has_own_collectives=splits_activations)
    world, number = World.join(config.communication.timeout_seconds, needs)
    undo = ExitStack()
    undo.callback(world.leave, number)
    try:
        batch_sizes, registry = config.batch_sizes(world.size), Registry.of(world)
        if registry.init_shards.is_in_use and isinstance(model, nn.Module):
            registry.init_shards.give_own_values(model.parameters())
            registry.init_shards.rendezvous(START_UP)
        check_model(model, registry)
        # An optimizer that is already made would lack a new parameter.
        stored = _settle_weights(model, config, weights, world, may_untie=optimizer is None or callable(optimizer))
        source, optimizer = optimizer, make_optimizer(optimizer, model, config)
        notices += coverage.of_optimizer(model, optimizer, config) if is_the_configs(source) else ()
        scheduler = make_scheduler(lr_scheduler, optimizer, config)
        prepared = _prepare(model, config, optimizer, stored, world, inspect, shard_axes or {}, notices)
        undo.callback(prepared.tiers.close)
        if pages := prepared.activation_pages:
            undo.callback(pages.close)
        config, convolutions = prepared.config, channels_last_convolutions(model)

        mesh = Mesh(world, prepared.plan.mesh, prepared.plan.shard_groups, prepared.plan.ties)
        world.sequencer.set_needs(number, needs._replace(group=mesh.ordering_group))
        scaler = LossScaler(config)
        builder = ModelBuilder(prepared.plan, world, mesh, number, prepared.tiers)
        sharded = builder.build(prepared.values, prepared.optimization, lambda: scaler.scale)
        undo.callback(registry.close_model, sharded)
        blocks = [sharded.table.units[index].module for index in prepared.plan.blocks]
        offload = InputOffload(pages, prepared.tiers.phases) if pages else None
        changes = ModuleChanges(model, blocks, RecomputationOptions.of(config, offload))
        undo.callback(changes.close)
        _change_modules(changes, sharded, prepared, convolutions, notices)

        if world.rank == 0:
            for notice in notices + prepared.values.notices:
                say_once(notice)
        engine = Engine(sharded, changes, config, batch_sizes, scaler, scheduler)
        if config.tensor_parallel.size > 1:
            tensor_parallel.check_first_update(engine, sharded.state)
        return engine
    except BaseException:
        undo.close()  # inside the handler, where `leave` can see the error and tell the other ranks
        raise
