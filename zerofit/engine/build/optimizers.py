"""The optimizer and the scheduler, from the arguments of `initialize` or from the config."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from zerofit.config import Config
from zerofit.errors import ConfigError, ZerofitError
from zerofit.optim.combined import Combined, parts_of
from zerofit.optim.factory import Groups, build_optimizer
from zerofit.optim.schedules import Schedule
from zerofit.optim.torch_schedules import torch_scheduler
from zerofit.zero.table import check_in_model

Optimizers = Optimizer | Sequence[Optimizer]
OptimizerSource = Optimizers | Callable[[list[nn.Parameter]], Optimizers] | Groups | None
SchedulerSource = Any


def is_the_configs(source: OptimizerSource) -> bool:
    return source is None or isinstance(source, Groups)


def make_optimizer(source: OptimizerSource, model: nn.Module, config: Config) -> Optimizer | None:
    if is_the_configs(source) and config.optimizer is None:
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


def _scheduler_of(config: Config, optimizer: Optimizer) -> Any:
    section = config.scheduler
    if section is None:
        return None
    if section.type not in section.TORCH_TYPES:
        return Schedule(optimizer, section)
    try:
        return torch_scheduler(optimizer, section)
    except ValueError as error:
        raise ConfigError(f"{config.source}: torch's {section.type} refuses scheduler.params: {error}") from None


def make_scheduler(source: SchedulerSource, optimizer: Optimizer | None, config: Config) -> Any:
    if optimizer is None:
        if source is not None:
            raise ZerofitError("`lr_scheduler` needs an optimizer. Pass one, or name one in the config.")
        return None
    if source is None:
        return _scheduler_of(config, optimizer)
    scheduler = source(optimizer) if isinstance(source, type) or not hasattr(source, "step") else source
    if getattr(scheduler, "optimizer", optimizer) not in (optimizer, *parts_of(optimizer)):
        raise ZerofitError(
            "`lr_scheduler` belongs to another optimizer than the engine's. Pass that optimizer too, or pass a "
            "function that makes the scheduler from an optimizer."
        )
    return scheduler
