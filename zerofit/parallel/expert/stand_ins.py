"""What `state_dict()` has for a stack of experts: its full shape, and no values.

So an adapter can be saved from it, and a file with only one rank's experts cannot.
"""

from typing import Any, NoReturn

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.expert.plan import parts_left
from zerofit.zero.guard import Guard, name_of


class _OnOtherRanks:
    __slots__ = ()


def _refuse() -> NoReturn:
    raise ZerofitError(
        "The experts are split over an expert-parallel group, so state_dict() has no values for them. On all ranks, "
        "use engine.export(), engine.full_state_dict(), or `with engine.gathered():`."
    )


def _read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name_of(function) != "untyped_storage":  # save_pretrained asks for that to find tied weights
        _refuse()
    with torch_internals.unguarded():
        return function(*args, **kwargs)


_guard = Guard(_OnOtherRanks)
_guard.set_reader(_read)


def put_stand_ins(module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    """A state_dict post-hook."""
    for name, parameter in module.named_parameters(prefix.removesuffix(".")):
        value, split = state.get(name, parameter), parts_left.get(parameter)
        if split and value is not parameter and value.shape != split.shape:
            state[name] = _guard.stand_in_for(parameter, split.shape)


def stack_behind(value: Any) -> Tensor | None:
    return _guard.parameter_behind(value) if _guard.is_stand_in(value) else None
