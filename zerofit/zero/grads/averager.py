"""The gradients' way between groups that hold the same shards: under hybrid sharding, and for a weight that several
stages of a pipeline have."""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.comm.transports.base import Transport, Wait
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.unit import Unit

_END = "the end of engine.backward()"


def _awaits_average(accumulator: Accumulator) -> bool:
    return accumulator.has_total and not (accumulator.is_averaged or accumulator.flat.is_absent)


class Averager:
    """Averages each total over the groups that replicate it: beside a step's last backward pass where it can, and
    else just before the gradient is read. The reducer owns it.

    Groups go at their own pace, and the sequencer gives them no common order. So before that pass all ranks agree on
    a list of units, and each then starts their all-reduces in that order, as its group's reductions finish.

    What always holds: no rank waits for another group inside the pass, where it would stop serving its own. At its
    end, even after an error, every rank has started and finished the whole list.
    """

    def __init__(
        self, units: list[Unit], mesh: Mesh, sequencer: Sequencer, control: Control, *, overlaps: bool
    ) -> None:
        self._units, self._sequencer, self._control = units, sequencer, control
        self._replicas: dict[Accumulator, Transport] = {
            accumulator: flat.replicas
            for unit in units
            for flat, accumulator in unit.accumulators.items()
            if flat.replicas.link.size > 1 or len(flat.plan.stages) > 1
        }
        """With those of other stages, so that all ranks list the same."""
        self.overlaps = overlaps and bool(self._replicas)
        self._forwards: Counter[Unit] = Counter()
        """Since the last backward pass, in the order of their first calls."""
        self._agreed: set[Unit] = set()
        self._waiting: deque[Unit] = deque()
        self.closed: set[Unit] = set()
        """The agreed units whose reduction has started. Their totals take nothing more until the pass is over."""
        self._averages: list[Wait] = []

    # Beside the last backward pass

    def note_forward(self, unit: Unit) -> None:
        self._forwards[unit] += 1

    def forget_forwards(self) -> None:
        self._forwards.clear()

    @contextmanager
    def beside_backward(self, wait_for_reduction: Callable[[], None]) -> Iterator[None]:
        """Around the sequencer's call for that pass."""
        order = self._backward_order()
        if not self._sequencer.all_propose([unit.index for unit in order], "starting engine.backward()"):
            yield
            return
        self._agreed, self._waiting = set(order), deque(order)
        try:
            yield
            self._control.barrier(_END)  # a rank that is stuck in a collective of the user's gets its error here
        finally:
            try:
                if not self._sequencer.has_failed:
                    wait_for_reduction()
                    self._finish()
            finally:
                self._agreed, self._waiting, self.closed, self._averages = set(), deque(), set(), []

    def _backward_order(self) -> list[Unit]:
        """A block that ran twice may be reduced twice, and is left out."""
        blocks = [unit for unit, calls in reversed(self._forwards.items()) if calls == 1 and unit.index != ROOT]
        with torch_internals.unguarded():
            return [unit for unit in (*blocks, self._units[ROOT]) if self._is_trained_in_replicas(unit)]

    def _is_trained_in_replicas(self, unit: Unit) -> bool:
        flats = (flat for flat, accumulator in unit.accumulators.items() if accumulator in self._replicas)
        return any(parameter.requires_grad for flat in flats for parameter in flat.parameters)

    def between_reductions(self, following: Unit) -> None:
        """None is under way. The sequencer gets here in one order on all ranks of a group, as NCCL needs."""
        while self._waiting and self._waiting[0] in self.closed:
            self._start(self._waiting.popleft())
        if following in self._agreed:
            self.closed.add(following)

    def _start(self, unit: Unit) -> None:
        self._averages += [each.average(self._replicas[each]) for each in unit.accumulators.values()]

    def _finish(self) -> None:
        while self._waiting:
            self._start(self._waiting.popleft())
        for wait in self._averages:
            wait()

    # Before the gradient is read

    def average_the_rest(self, name: str) -> None:
        """Call it on every rank, once nothing is unsent."""
        if not self._replicas:
            return
        # One group may have used a unit that another has not, and an all-reduce needs both.
        accumulators = list(self._replicas)
        mine = [at for at, each in enumerate(accumulators) if _awaits_average(each)]
        for at in sorted({at for theirs in self._control.all_gather(name, mine).values() for at in theirs}):
            if not accumulators[at].flat.is_absent:
                accumulators[at].average(self._replicas[accumulators[at]])()
