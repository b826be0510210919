"""Notices parameters that the user has put into the model since it was sharded."""

import itertools

from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.grads.placeholder import GradientPlaceholder
from zerofit.zero.table import ParameterTable


class Additions:
    """They are no harm until they get a gradient, which no rank would reduce and the optimizer would not see."""

    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._look()

    def _look(self) -> None:
        model = self._table.module
        self._added: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p not in self._table}
        # Walking the model in every step would take ten times as long as comparing these.
        self._dicts = [members for module in model.modules() for members in torch_internals.members_of(module)]
        self._members = self._current_members()

    def _current_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(map(dict.values, self._dicts)))

    def check(self) -> None:
        if list(map(id, self._current_members())) != list(map(id, self._members)):
            self._look()
        with torch_internals.unguarded():
            for name, parameter in self._added.items():
                if parameter.grad is not None and not isinstance(parameter.grad, GradientPlaceholder):
                    raise ZerofitError(
                        f"{name} was put into the model after zerofit.initialize, so the engine cannot train it. "
                        "Replace or add modules before that call, or freeze this one. To give a weight new values, "
                        "copy them into it, as load_state_dict() does without assign=True."
                    )
