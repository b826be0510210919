"""From a model and a config to an engine."""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zerofit.comm.world import World
from zerofit.config import Config
from zerofit.device import CPU, Device, open_device
from zerofit.engine.blocks.compiling import check_backend, compile_blocks
from zerofit.engine.blocks.memory_formats import ChannelsLastInput, channels_last_convolutions
from zerofit.engine.blocks.recomputation import recompute_blocks
from zerofit.engine.build import placement, tensor_parallel
from zerofit.engine.build.capacity import Capacity, capacity_of
from zerofit.engine.build.checks import check_model, check_ranks_agree, check_takes_hooks
from zerofit.engine.build.sizing import Sizing
from zerofit.engine.engine import Engine
from zerofit.errors import ConfigError, ZerofitError
from zerofit.ops.kernels import Kernels, load_kernels, ops_are_off
from zerofit.ops.toolchain import OpUnavailable
from zerofit.optim.combined import Combined, parts_of
from zerofit.optim.factory import Groups, build_optimizer
from zerofit.optim.kinds import Reach, reach_of
from zerofit.optim.schedules import Schedule
from zerofit.parallel.plan import TensorPlan, make_tensor_plan
from zerofit.zero.init.initial_values import Construction
from zerofit.zero.init.zero_init import LooseShards
from zerofit.zero.model import ShardedModel, check_in_model
from zerofit.zero.plan.policy import Policy

Optimizers = Optimizer | Sequence[Optimizer]
OptimizerSource = Optimizers | Callable[[list[nn.Parameter]], Optimizers] | Groups | None
SchedulerSource = Any
Inspector = Callable[[Config, Sizing, Capacity, World], None]
"""Runs on every rank, just before anything is allocated."""

_log = logging.getLogger("zerofit")


@functools.cache
def _say_once(notice: str) -> None:
    _log.warning("zerofit: %s", notice)


def _is_the_configs(source: OptimizerSource) -> bool:
    return source is None or isinstance(source, Groups)


def _make_optimizer(source: OptimizerSource, model: nn.Module, config: Config) -> Optimizer | None:
    if _is_the_configs(source) and config.optimizer is None:
        return None
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ZerofitError("The model has no trainable parameter. Unfreeze some, or leave the optimizer out.")
    if source is None and config.optimizer:
        return build_optimizer(config.optimizer, model, trainable)
    optimizer: Any = source(trainable) if callable(source) else source
    if isinstance(source, Groups) and config.optimizer:
        optimizer = build_optimizer(config.optimizer, model, source)
    if isinstance(optimizer, list | tuple) and optimizer and all(isinstance(part, Optimizer) for part in optimizer):
        optimizer = Combined(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise ZerofitError(
            f"`optimizer` gave a {type(optimizer).__name__}. Pass a torch.optim.Optimizer, a list of them, or a "
            "function that makes either from a list of parameters."
        )
    check_in_model([p for group in optimizer.param_groups for p in group["params"]], set(model.parameters()))
    return optimizer


def _make_scheduler(source: SchedulerSource, optimizer: Optimizer | None, config: Config) -> Any:
    if optimizer is None:
        if source is not None:
            raise ZerofitError("`lr_scheduler` needs an optimizer. Pass one, or name one in the config.")
        return None
    if source is None:
        return Schedule(optimizer, config.scheduler) if config.scheduler else None
    scheduler = source(optimizer) if isinstance(source, type) or not hasattr(source, "step") else source
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *parts_of(optimizer)):
        raise ZerofitError(
            "`lr_scheduler` belongs to another optimizer than the engine's. Pass that optimizer too, or pass a "
            "function that makes the scheduler from an optimizer."
        )
    return scheduler


def _agree_on_kernels(world: World, policy: Policy, notices: list[str]) -> Kernels | None:
    """All ranks use them or none does: the fallback rounds differently, and replicas must not drift apart."""
    kernels, reason = None, None
    try:
        kernels = load_kernels(CPU if policy.update_tier == "host" else world.device)
    except OpUnavailable as error:
        reason = str(error)
    reasons = {rank: why for rank, why in world.sequencer.meet("zerofit.initialize()", reason).items() if why}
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
    if config.checkpoint.dir and optimizer is None and config.optimizer is None:
        notices.append(f"{config.source}: `checkpoint.dir` is not used, because there is no optimizer.")
    return notices


def _sizing(
    model: nn.Module, optimizer: Optimizer | None, world: World, device: Device, per_host: int | None, plan: TensorPlan
) -> Sizing:
    reaches = {part: reach_of(part) for part in (parts_of(optimizer) if optimizer else ())}
    traits = device.has_host_tier, world.device.type == "cpu", world.transport.needs_inbox
    return Sizing(model, reaches, world.size, world.rank, *traits, per_host, plan.splits)


def _shard(
    model: nn.Module,
    config: Config,
    optimizer: Optimizer | None,
    weights: Path | None,
    world: World,
    number: int,
    inspect: Inspector | None,
) -> tuple[ShardedModel, Config, list[str]]:
    """Gives the config with its stage, and the notices. A model that has values is not touched until nothing is left
    to refuse."""
    device = open_device(world.device)
    check_ranks_agree(world, model, config, optimizer)
    neighbours, hosts_are_alike = world.count_neighbours()
    tensor_plan = make_tensor_plan(model, config.tensor_parallel, world.rank % config.tensor_parallel.size)
    sizing = _sizing(model, optimizer, world, device, neighbours if hosts_are_alike else None, tensor_plan)
    reaches = sizing.reaches
    notices = [
        f"{type(part).__name__} may couple its tensors, so rank 0 alone holds its state and computes its update."
        for part, reach in reaches.items()
        if reach is Reach.MODEL and world.size > 1
    ]
    placement.check_optimizers(sizing.policy(config), reaches, config.source)
    tensor_parallel.check_optimizers(tensor_plan, reaches, config)
    capacity = capacity_of(sizing, config, world, device, neighbours)
    if "stage" in config.zero_optimization.unfilled:
        config = placement.with_lowest_stage(config, sizing, capacity, world)
        notices.append(f"{config.source}: stage {config.zero_optimization.stage} is the lowest whose state fits.")
    check_takes_hooks(model, config)
    plan = sizing.plan(config)
    if inspect:
        inspect(config, sizing, capacity, world)
    placement.check_fit(plan, config, sizing, capacity, world)
    kernels = _agree_on_kernels(world, plan.policy, notices) if optimizer else None
    with world.failing_together():
        construction = Construction(model, weights, world.device)
        tiers = placement.open_tiers(plan, config, reaches, device)

    convolutions = channels_last_convolutions(model)
    sharded = ShardedModel(plan, world, world.mesh(sizing.mesh_shape(config)), number, tiers, construction)
    sharded.handles += [each.register_forward_pre_hook(ChannelsLastInput()) for each in convolutions]
    if tensor_plan.styles:
        tensor_parallel.split_layers(sharded, tensor_plan)
    if optimizer:
        sharded.attach_optimizer(optimizer, reaches, kernels)
    return sharded, config, notices + construction.notices


def build_engine(
    model: nn.Module,
    config: Config,
    optimizer: OptimizerSource,
    lr_scheduler: SchedulerSource,
    weights: Path | None,
    inspect: Inspector | None = None,
) -> Engine:
    if unfilled := config.keys_to_fill():
        raise ConfigError(
            f'{config.source}: {", ".join(unfilled)} {"is" if len(unfilled) == 1 else "are"} still "auto". '
            "Write the values in, or leave the keys out to get their defaults."
        )
    compiles = config.compile if config.compile and config.compile.is_on else None
    if compiles:
        check_backend(compiles, config.source)
    notices = _notices(config, None if _is_the_configs(optimizer) else optimizer, lr_scheduler)
    world, number = World.join(config.communication.timeout_seconds, config.communication.exchange_intents)
    try:
        batch_sizes = config.batch_sizes(world.size)
        if (loose := LooseShards.of(world)).is_in_use and isinstance(model, nn.Module):
            loose.give_own_values(model.parameters())
            loose.settle("zerofit.initialize()")
        check_model(model, world)
        optimizer = _make_optimizer(optimizer, model, config)
        scheduler = _make_scheduler(lr_scheduler, optimizer, config)
        sharded, config, more_notices = _shard(model, config, optimizer, weights, world, number, inspect)
        if compiles:
            compile_blocks(sharded, compiles)
        recomputes = config.activation_checkpointing
        if recomputes.enabled and recomputes.fraction and not recompute_blocks(sharded, recomputes.fraction):
            notices.append(f"{config.source}: activation_checkpointing does nothing, since the model has no blocks.")
        for notice in notices + more_notices if world.rank == 0 else ():
            _say_once(notice)
        engine = Engine(sharded, config, batch_sizes, scheduler)
        if config.tensor_parallel.size > 1:
            tensor_parallel.check_first_update(engine, sharded)
        return engine
    except BaseException:
        if number in world.models:
            world.models[number].close()
        world.leave(number)
        raise
