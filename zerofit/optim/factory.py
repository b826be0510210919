"""The optimizer that a config describes. It is an ordinary torch.optim one."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from zerofit.config.optimizers import OptimizerConfig
from zerofit.config.section import Kind, kind_of
from zerofit.optim.lion import Lion

_CLASSES: dict[str, Callable[..., Optimizer]] = {
    "Adam": torch.optim.Adam,
    "AdamW": torch.optim.AdamW,
    "SGD": torch.optim.SGD,
    "Lion": Lion,
    "Adagrad": torch.optim.Adagrad,
}


def build_optimizer(config: OptimizerConfig, parameters: list[nn.Parameter]) -> Optimizer:
    settings = {name for name, field in config.params.keys().items() if kind_of(field) is Kind.SETTING}
    options = config.params.model_dump(include=settings - {"bias_correction"})
    name = "AdamW" if options.pop("adam_w_mode", False) else config.type
    if name in ("Adam", "AdamW") and not any(parameter.is_complex() for parameter in parameters):
        options["fused"] = True  # for when zerofit's own kernel is not available
    return _CLASSES[name](parameters, **options)
