"""The step of an optimizer that needs full tensors, such as Muon."""

from torch import Tensor

from zerofit.optim.stepper import Operand, Stepper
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
        if self._policy.state_tier == "disk" and selection:
            for flat, positions in selection.items():  # so that only one flat's state is in memory
                self._step(stepper, {flat: positions}, scale, idle)
        else:
            self._step(stepper, selection, scale, idle)

    def _step(self, stepper: Stepper, selection: Selection, scale: float, idle: bool) -> None:
        owners, masters, operands = {}, {}, {}
        for flat, positions in selection.items():
            owners[flat] = {position: self._state.owner_of(flat.parameters[position]) for position in positions}
            masters[flat] = self._gather(flat, flat.master, owners[flat])
            for position, gradient in self._gather(flat, self._accumulators[flat].total, owners[flat]).items():
                operands[flat.parameters[position]] = Operand(masters[flat][position], gradient)

        entries = stepper.optimizer.state
        homes = {parameter: self._state.bring_in(entries.get(parameter, {})) for parameter in operands}
        if not idle:
            stepper.step(operands, scale)
        for parameter in operands:
            self._state.put_away(entries.get(parameter, {}), homes[parameter])

        for flat in selection:
            flat.master.scatter(owners[flat], masters.pop(flat), _activity(flat))

    def _gather(self, flat: Flat, array: ShardedArray, owners: Owners) -> dict[int, Tensor]:
        fulls = array.gather(owners, _activity(flat))
        return {position: full.view(flat.shapes[position]).to(self._state.device) for position, full in fulls.items()}


def _activity(flat: Flat) -> str:
    return f"moving {flat.names[0]} to or from its owner"
