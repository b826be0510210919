"""From a model and a config to an engine."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zerofit.comm.world import World
from zerofit.config import Config
from zerofit.engine.agreement import check_model, check_ranks_agree
from zerofit.engine.compiling import check_backend, compile_blocks
from zerofit.engine.engine import Engine
from zerofit.engine.precision import DTYPES, compute_dtype
from zerofit.errors import ConfigError, ZerofitError
from zerofit.ops.kernels import Kernels, load_kernels, ops_are_off
from zerofit.ops.toolchain import OpUnavailable
from zerofit.optim.combined import Combined, parts_of
from zerofit.optim.factory import build_optimizer
from zerofit.optim.kinds import Reach, reach_of
from zerofit.optim.schedules import Schedule
from zerofit.zero.model import ShardedModel, check_in_model
from zerofit.zero.plan import make_plan
from zerofit.zero.policy import Policy
from zerofit.zero.update import Reaches

Optimizers = Optimizer | Sequence[Optimizer]
OptimizerSource = Optimizers | Callable[[list[nn.Parameter]], Optimizers] | None
SchedulerSource = Any

_log = logging.getLogger("zerofit")


@functools.cache
def _say_once(notice: str) -> None:
    _log.warning("zerofit: %s", notice)


def policy_for(config: Config, reaches: Reaches, world: World) -> Policy:
    """The only place that knows what a stage number means."""
    zero = config.zero_optimization
    has_owners = any(reach is not Reach.ELEMENT for reach in reaches.values())  # one rank holds each tensor's state
    return Policy(
        shard_optimizer=zero.stage >= 1 or has_owners,
        shard_gradients=zero.stage >= 2,
        shard_weights=zero.stage >= 3,
        shared_memory=config.communication.shared_memory and world.device.type == "cpu" and world.size > 1,
        compute_dtype=compute_dtype(config),
        fp32_parameters=config.data_types.fp32_parameters,
        wire_dtype=DTYPES[config.communication_data_type] if config.communication_data_type else None,
        prefetch=zero.prefetch_units,
    )


def _make_optimizer(source: OptimizerSource, model: nn.Module, config: Config) -> Optimizer | None:
    if source is None and config.optimizer is None:
        return None
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ZerofitError("The model has no trainable parameter. Unfreeze some, or leave the optimizer out.")
    if source is None and config.optimizer:
        return build_optimizer(config.optimizer, model, trainable)
    optimizer = source(trainable) if callable(source) else source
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


def _agree_on_kernels(world: World, notices: list[str]) -> Kernels | None:
    """All ranks use them or none does: the fallback rounds differently, and replicas must not drift apart."""
    kernels, reason = None, None
    try:
        kernels = load_kernels(world.device)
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
    return notices


def build_engine(model: nn.Module, config: Config, optimizer: OptimizerSource, lr_scheduler: SchedulerSource) -> Engine:
    if unfilled := config.unfilled_keys():
        raise ConfigError(
            f'{config.source}: {", ".join(unfilled)} {"is" if len(unfilled) == 1 else "are"} still "auto". '
            "Write the values in, or leave the keys out to get their defaults."
        )
    world, number = World.join(config.communication.timeout_seconds, config.communication.exchange_intents)
    try:
        # All that can be refused is, before the model is touched.
        batch_sizes = config.batch_sizes(world.size)
        notices = _notices(config, optimizer, lr_scheduler)
        compiles = config.compile if config.compile and config.compile.is_on else None
        if compiles:
            check_backend(compiles, config.source)
        check_model(model, world, config)
        optimizer = _make_optimizer(optimizer, model, config)
        scheduler = _make_scheduler(lr_scheduler, optimizer, config)
        reaches = {part: reach_of(part) for part in (parts_of(optimizer) if optimizer else ())}
        notices += [
            f"{type(part).__name__} may couple its tensors, so rank 0 alone holds its state and computes its update."
            for part, reach in reaches.items()
            if reach is Reach.MODEL and world.size > 1
        ]
        policy = policy_for(config, reaches, world)
        plan = make_plan(model, policy, world.size, trains=bool(optimizer), needs_inbox=world.transport.needs_inbox)
        check_ranks_agree(world, model, config, optimizer)
        kernels = _agree_on_kernels(world, notices) if optimizer else None

        sharded = ShardedModel(plan, world, number)
        if optimizer:
            sharded.attach_optimizer(optimizer, reaches, kernels)
        if compiles:
            compile_blocks(sharded, compiles)
    except BaseException:
        world.leave(number)
        raise
    for notice in notices if world.rank == 0 else ():
        _say_once(notice)
    return Engine(sharded, config, batch_sizes, scheduler)
