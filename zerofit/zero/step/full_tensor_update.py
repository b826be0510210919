"""The step of an optimizer that needs full tensors, such as Muon."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.owners import goes_flat_by_flat
from zerofit.zero.plan.policy import Policy
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.array import Owners, ShardedArray
from zerofit.zero.storage.flat import Flat, Selection


class FullTensorUpdate:
    """Each parameter's gradient and master weights are gathered on its owner, and the new weights scattered again."""

    def __init__(self, state: OptimizerState, accumulators: dict[Flat, Accumulator], policy: Policy) -> None:
        self._state, self._accumulators, self._policy = state, accumulators, policy

    def step(self, stepper: Stepper, selection: Selection, scale: float, *, idle: bool) -> None:
        """Call it on every rank. An `idle` one owns nothing, and does not call the optimizer."""
        if selection and goes_flat_by_flat(stepper.optimizer, self._policy):
            for flat, positions in selection.items():
                self._step(stepper, {flat: positions}, scale, idle)
        else:
            self._step(stepper, selection, scale, idle)

    def _step(self, stepper: Stepper, selection: Selection, scale: float, idle: bool) -> None:
        with self.on_owners(stepper, selection) as masters:
            operands: dict[Tensor, Operand] = {}
            for flat, positions in selection.items():
                gradients = self._gather(flat, self._accumulators[flat].total, self._owners(flat, positions))
                operands |= {parameter: Operand(masters[parameter], each) for parameter, each in gradients.items()}
            if not idle:
                stepper.step(operands, scale)

    @contextmanager
    def on_owners(self, stepper: Stepper, selection: Selection) -> Iterator[dict[Tensor, Tensor]]:
        """On every rank. The full master weights of what this rank owns, to change, with their state at hand."""
        masters: dict[Tensor, Tensor] = {}
        for flat, positions in selection.items():
            masters |= self._gather(flat, flat.master, self._owners(flat, positions))
        entries = stepper.optimizer.state
        homes = {parameter: self._state.bring_in(entries.get(parameter, {})) for parameter in masters}
        yield masters
        for parameter in masters:
            self._state.put_away(entries.get(parameter, {}), homes[parameter])
        for flat, positions in selection.items():
            mine = {at: masters.pop(flat.parameters[at]) for at in positions if flat.parameters[at] in masters}
            flat.master.scatter(self._owners(flat, positions), mine, _activity(flat))

    def _owners(self, flat: Flat, positions: list[int]) -> Owners:
        return {position: self._state.owner_of(flat.parameters[position]) for position in positions}

    def _gather(self, flat: Flat, array: ShardedArray, owners: Owners) -> dict[Tensor, Tensor]:
        fulls = array.gather(owners, _activity(flat))
        return {flat.parameters[at]: full.view(flat.shapes[at]).to(self._state.device) for at, full in fulls.items()}


def _activity(flat: Flat) -> str:
    return f"moving {flat.names[0]} to or from its owner"
