"""Notices, at each step, changes to the model or the optimizer that the engine cannot follow."""

import itertools

from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.zero.grads.placeholder import GradientPlaceholder
from zerofit.zero.step.updater import Updater
from zerofit.zero.table import ParameterTable, check_in_model

_IN_MID_RUN = (
    "Or start a new engine on the changed model: call deepspeed.initialize again, or else, on every rank, "
    "`state = engine.full_state_dict()`, engine.destroy(), `model.load_state_dict(state, assign=True)` and "
    "zerofit.initialize."
)


class StepChecks:
    def __init__(self, table: ParameterTable) -> None:
        self._table = table
        self._walk_model()

    def run(self, updater: Updater) -> None:
        """On this rank alone."""
        with torch_internals.unguarded():
            self._check_none_was_unfrozen()
            self._check_none_was_added()
        check_in_model(updater.state.parameters(), self._table)
        for stepper in updater.steppers:
            stepper.check_step_is_as_it_was()

    def _check_none_was_unfrozen(self) -> None:
        for flat in (flat for flat in self._table.flats if not flat.plan.trainable):
            for name, parameter in zip(flat.names, flat.parameters, strict=True):
                if parameter.requires_grad:
                    raise ZerofitError(
                        f"{name} was frozen at zerofit.initialize and is trainable now. Leave it trainable for "
                        f"that call and freeze it afterwards; requires_grad_() then works both ways. {_IN_MID_RUN}"
                    )

    def _check_none_was_added(self) -> None:
        """A new parameter is no harm until it gets a gradient, which no rank would reduce."""
        if list(map(id, self._current_members())) != list(map(id, self._members)):
            self._walk_model()
        for name, parameter in self._added.items():
            if parameter.grad is not None and not isinstance(parameter.grad, GradientPlaceholder):
                raise ZerofitError(
                    f"{name} was put into the model after zerofit.initialize, so the engine cannot train it. "
                    "Add it before that call, trainable, and freeze it until it is to train. To give a weight new "
                    f"values, copy them into it, as load_state_dict() does without assign=True. {_IN_MID_RUN}"
                )

    def _walk_model(self) -> None:
        model = self._table.module
        self._added: dict[str, Tensor] = {name: p for name, p in model.named_parameters() if p not in self._table}
        # Comparing the contents of these is much quicker than walking the model in every step.
        self._dicts = [members for module in model.modules() for members in torch_internals.members_of(module)]
        self._members = self._current_members()

    def _current_members(self) -> list[object]:
        return list(itertools.chain.from_iterable(each.values() for each in self._dicts))
