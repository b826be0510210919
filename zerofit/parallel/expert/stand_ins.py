"""What `state_dict()` has for a stack of experts: its full shape, and no values.

So an adapter can be saved from it, and a file with only one rank's experts cannot.
"""

import functools
from typing import Any, NoReturn

from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.expert.plan import split_of
from zerofit.zero.guard import Guard, name_of
from zerofit.zero.hooks import do_nothing


class _OnOtherRanks:
    __slots__ = ()


def _refuse(what_happens: str) -> NoReturn:
    raise ZerofitError(
        f"The experts are split over an expert-parallel group, so {what_happens} them. On all ranks, "
        "use engine.export(), engine.full_state_dict(), or `with engine.gathered():`."
    )


def _read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name_of(function) != "untyped_storage":  # save_pretrained asks for that to find tied weights
        _refuse("state_dict() has no values for")
    with torch_internals.unguarded():
        return function(*args, **kwargs)


_guard = Guard(_OnOtherRanks)
_guard.set_reader(_read)


class StandIns:
    """A state_dict post-hook. It also keeps a copy or a pickle of its module from having only this rank's experts."""

    def __init__(self, module: nn.Module) -> None:
        self._parameters = list(module.parameters())

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
        for name, parameter in module.named_parameters(prefix.removesuffix(".")):
            value, split = state.get(name, parameter), split_of(parameter)
            if split and value is not parameter and value.shape != split.shape:
                state[name] = _guard.stand_in_for(parameter, split.shape)

    def __reduce__(self) -> tuple[Any, ...]:
        if any(map(split_of, self._parameters)):
            _refuse("a copy of the model would lack most of")
        return functools.partial, (do_nothing,)


def stack_behind(value: Any) -> Tensor | None:
    return _guard.parameter_behind(value) if _guard.is_stand_in(value) else None
