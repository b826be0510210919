"""DeepSpeed's optimizer classes. Each makes the plain optimizer with the same update, which the engine then runs
with its own kernels, wherever the state lies. So a checkpoint does not depend on which of them a script chose."""

import inspect
from collections.abc import Iterable
from inspect import Parameter
from typing import Any, ClassVar

from torch import nn
from torch.optim import Optimizer

from zerofit.config.loading import validate
from zerofit.optim.factory import build_optimizer


def by_name(order: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a call, given the order of the positional ones. The config's section checks the others."""
    names = dict.fromkeys([*order.split(), *kwargs])
    signature = inspect.Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in names])
    return signature.bind(*args, **kwargs).arguments


class _Maker:
    _TYPE: ClassVar[str]
    _ORDER: ClassVar[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> Optimizer:  # type: ignore[misc]
        options = by_name(cls._ORDER, args, kwargs)
        parameters: Iterable[Any] = options.pop(cls._ORDER.split()[0])
        section = validate({"optimizer": {"type": cls._TYPE, "params": options}}, cls.__name__).optimizer
        assert section
        return build_optimizer(section, nn.Module(), parameters)

    def __init_subclass__(cls) -> None:
        if inspect.getmodule(cls) is not inspect.getmodule(_Maker):
            raise TypeError(f"zerofit cannot derive {cls.__name__} from that class. Derive it from one in torch.optim.")


class FusedAdam(_Maker):
    _TYPE, _ORDER = "Adam", "params lr bias_correction betas eps adam_w_mode weight_decay amsgrad set_grad_none"


class DeepSpeedCPUAdam(_Maker):
    _TYPE = "Adam"
    _ORDER = "model_params lr bias_correction betas eps weight_decay amsgrad adamw_mode fp32_optimizer_states"


class DeepSpeedCPUAdagrad(_Maker):
    _TYPE, _ORDER = "Adagrad", "model_params lr eps weight_decay amsgrad fp32_optimizer_states"


class FusedLion(_Maker):
    _TYPE, _ORDER = "Lion", "params lr betas weight_decay set_grad_none"


class DeepSpeedCPULion(_Maker):
    _TYPE, _ORDER = "Lion", "model_params lr betas weight_decay fp32_optimizer_states"


class FusedLamb(_Maker):
    _TYPE = "Lamb"
    _ORDER = (
        "params lr bias_correction betas eps eps_inside_sqrt weight_decay max_grad_norm max_coeff min_coeff amsgrad"
    )
