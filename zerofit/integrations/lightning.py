"""What Lightning's Trainer does around an engine."""

from torch import nn

from zerofit.instances import is_instance

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def is_run_by_trainer(module: nn.Module) -> bool:
    is_lightnings = any(is_instance(module, package, "LightningModule") for package in _PACKAGES)
    return is_lightnings and vars(module).get("_trainer") is not None


def divides_the_loss(module: nn.Module) -> bool:
    """By the accumulation steps, as it must under DDP. DeepSpeed then divides once more."""
    return is_run_by_trainer(module) and bool(module.automatic_optimization)
