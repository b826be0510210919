"""The one gradient path: from autograd into the accumulators, and from there to the rank with each shard."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.config.mesh import TENSOR_AXES
from zerofit.zero.grads.accumulate_hooks import AccumulateHooks
from zerofit.zero.grads.averager import Averager
from zerofit.zero.grads.history import History
from zerofit.zero.grads.placeholder import Placeholders
from zerofit.zero.hooks import do_nothing
from zerofit.zero.plan.policy import Policy
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.flat import Selection
from zerofit.zero.table import ParameterTable, ParamRef
from zerofit.zero.unit import Unit


class Reducer:
    """Takes each gradient from autograd as it is made, and decides when a unit's are reduced. It owns the hooks on
    the parameters, and their `.grad`.

    A block is reduced as soon as all its parameters have a gradient, or else when backward moves on to another block.
    The root unit is reduced when backward ends. Where gradients are sharded that is so in every backward pass, and
    elsewhere only in the last before a step. A gradient that arrives after its unit's turn only costs another
    reduction.

    What always holds:
    - At most one unit's reduction is under way, while backward computes the next.
    - Once all is reduced and averaged, each total is the mean gradient over all ranks, times `total_scale`.
    """

    def __init__(
        self,
        table: ParameterTable,
        mesh: Mesh,
        sequencer: Sequencer,
        control: Control,
        loss_scale: Callable[[], float],
        policy: Policy,
    ) -> None:
        self._units, self._mesh, self._sequencer = table.units, mesh, sequencer
        self.loss_scale, self._shards_gradients = loss_scale, policy.shard_gradients
        self.weight = 1.0
        """The mean over the ranks of their micro-batches' weights, while the user may see `train_batch`'s gradient."""
        self.accumulators = {flat: each for unit in table.units for flat, each in unit.accumulators.items()}
        self._to_one_scale = {
            flat: mesh.shape.shard / mesh.shape.size(flat.plan.axes - TENSOR_AXES) * len(flat.plan.stages)
            for flat in self.accumulators
        }
        """A unit whose group is not the usual one adds up more or fewer ranks. The stages that share a tied weight
        are averaged like any replicas, though their gradients add up."""
        self._operations = [_ReduceOperation(self, unit) for unit in table.units]
        self._numbers = [sequencer.register(operation) for operation in self._operations]
        self._in_flight: Unit | None = None
        self._current: Unit | None = None
        """The block that backward is in."""
        self._reduces_now = policy.shard_gradients
        self._rescale: float | None = None
        """None outside `receiving`."""
        self.on_plain_backward: Callable[[], None] = do_nothing
        """Is to enter `receiving`, when a gradient comes from a backward pass that no engine started."""
        self._received: list[ParamRef] = []
        """In the running backward pass."""
        self.history = History(mesh, control)
        self.averager = Averager(table.units, mesh, sequencer, control, overlaps=policy.averages_in_backward)
        self._late: list[tuple[ParamRef, Tensor, float]] = []
        """Gradients that wait for their unit's average to finish."""

        with torch_internals.unguarded():
            self._refs = [ref for parameter, ref in table.refs.items() if parameter.requires_grad]
            self._handles = {
                ref.parameter: ref.parameter.register_post_accumulate_grad_hook(
                    functools.partial(self._on_gradient, ref)
                )
                for ref in self._refs
            }
            self._early_handles = [ref.parameter.register_hook(self._before_gradient) for ref in self._refs]
        self._gradients_in = Counter(ref.unit for ref in self._refs if ref.unit.index != ROOT)
        self._to_come: Counter[Unit] = Counter()
        """Of each block's gradients, in the running backward pass."""
        self.accumulate_hooks = AccumulateHooks(self._handles)
        self.placeholders = Placeholders(self._refs)

    @property
    def total_scale(self) -> float:
        """A reduction adds and does not divide, so that the division can be part of the update's one factor."""
        return self.loss_scale() * self._mesh.shape.shard * self.weight

    # During backward

    @property
    def is_receiving(self) -> bool:
        return self._rescale is not None

    @property
    def rescale_factor(self) -> float:
        """What the gradients of the running pass are multiplied by."""
        return self._rescale or 1.0

    @contextmanager
    def receiving(self, loss_scale: float, *, before_step: bool) -> Iterator[None]:
        """Around a backward pass. The loss may be another engine's, with another scale."""
        self._reduces_now = before_step or self._shards_gradients
        try:
            self._follow_edits()
            self._to_come = self._gradients_in.copy()
            self._rescale = self.loss_scale() / loss_scale
            with self.accumulate_hooks.held_back():
                yield
            if self._reduces_now:
                self.reduce_the_rest()
        except BaseException:
            self.history.note_cut(self._received)
            raise
        finally:
            self.history.backwards += bool(self._received)
            self._received = []
            self._rescale = self._current = None
            self._reduces_now = self._shards_gradients
            self.show_placeholders()

    @contextmanager
    def averaging(self) -> Iterator[None]:
        """Around the whole of a step's last backward pass, under hybrid sharding."""
        try:
            with self.averager.beside_backward(self.wait):
                yield
        finally:
            late, self._late = self._late, []
            for ref, gradient, factor in late:  # the step reduces and averages their units again
                self.accumulators[ref.flat].add(ref.position, gradient * factor)

    @unserializable_hook
    def _before_gradient(self, _gradient: Tensor) -> None:
        """Before autograd touches `.grad`, where it must find None, and before the user's hooks."""
        if self._rescale is None and torch_internals.is_about_to_accumulate():
            self.ensure_receiving()

    def ensure_receiving(self) -> None:
        """Inside a backward pass that gives the model a gradient."""
        with self._sequencer.threads.lock:  # each device has a thread
            if self._rescale is None:
                self.on_plain_backward()

    def _on_gradient(self, ref: ParamRef, parameter: Tensor) -> None:
        with torch_internals.unguarded():
            gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        assert self._rescale is not None
        self._received.append(ref)
        self._add(ref, gradient, self._rescale)
        self._to_come[ref.unit] -= 1
        # Ranks that split a sequence may use different experts, and must not wait here while one is in an all-to-all.
        if not self._to_come[ref.unit] and self._reduces_now and self._mesh.shape.sequence_size == 1:
            self._request(ref.unit)

    def _add(self, ref: ParamRef, gradient: Tensor, factor: float) -> None:
        if ref.flat in self.accumulators:  # an engine without an optimizer has none
            self.backward_reached(ref.unit)
            self._accumulate(ref, gradient, factor)

    def add_for_others(self, ref: ParamRef, gradient: Tensor, factor: float) -> None:
        """From another rank's backward pass, which also requests the unit's next reduction."""
        if accumulator := self.accumulators.get(ref.flat):
            self._accumulate(ref, gradient, factor)
            accumulator.is_awaited = True

    def _accumulate(self, ref: ParamRef, gradient: Tensor, factor: float) -> None:
        unit, flat, position = ref
        if self._in_flight is unit and not self._shards_gradients:
            self.wait()  # the reduction is still reading this very buffer
        factor *= self._to_one_scale[flat] * self.weight
        gradient = gradient.detach()
        if unit in self.averager.closed:
            self._late.append((ref, gradient, factor))
        else:
            self.accumulators[flat].add(position, gradient if factor == 1 else gradient * factor)

    def backward_reached(self, unit: Unit) -> None:
        """So it is most likely done with the block before. The root's gradients come at any time, and say nothing."""
        if unit is self._current or unit.index == ROOT:
            return
        before, self._current = self._current, unit
        if before and self._reduces_now:
            self._request(before)

    def reduce_the_rest(self) -> None:
        """Outside a backward pass, a rendezvous must follow."""
        for unit in reversed(self._units):
            self._request(unit)
        self._current = None

    def _request(self, unit: Unit) -> None:
        if self.is_due(unit):
            self._sequencer.request(self._numbers[unit.index])  # this comes back to `start`, on all ranks

    def is_due(self, unit: Unit) -> bool:
        return unit.has_unsent_gradients and unit not in self.averager.closed

    def start(self, unit: Unit, wanted: bool) -> None:
        if unit in self.averager.closed:  # on all ranks of its group
            return
        self.wait()  # the two would need the same buffers
        self.averager.between_reductions(unit)
        unit.reduce(wanted)
        self.history.note_reduction(unit)
        self._in_flight = unit

    def wait(self) -> None:
        """The sequencer calls it too, at the end of the backward pass or the rendezvous."""
        unit, self._in_flight = self._in_flight, None
        if unit:
            unit.wait_for_reduction()

    # Before the gradient is read: `send_remaining`, a rendezvous, and the averager's `average_the_rest`

    def send_remaining(self) -> None:
        """Send what is still unsent. A rendezvous must follow, in which the other ranks serve these reductions."""
        self._follow_edits()
        self.reduce_the_rest()

    def rescale(self, factor: float) -> None:
        for accumulator in self.accumulators.values():
            if accumulator.has_total and factor != 1:
                with accumulator.summed.editing() as total:
                    total.mul_(factor)
                accumulator.known_squares = None

    def agree_in_tensor_group(self, selection: Selection) -> None:
        if self._mesh.shape.tensor > 1:
            for flat in selection:
                if not flat.plan.splits:
                    self.accumulators[flat].agree(self._mesh.tensor)

    def clear(self, optimized: Container[Tensor] | None = None) -> None:
        """Drop all gradients. A step says which parameters it has `optimized`."""
        self.wait()
        for accumulator in self.accumulators.values():
            accumulator.clear()
        self._current = None
        self.placeholders.remove(optimized)
        if optimized is None:
            self.history.note_drop(self._refs)
            self.history.backwards = 0
        else:
            self.history.reset()

    def close(self) -> None:
        self.placeholders.remove()
        self.placeholders.read = None
        self._operations.clear()
        for handle in (*self._handles.values(), *self._early_handles):
            handle.remove()

    # What the user sees

    def show_placeholders(self) -> None:
        if any(accumulator.used or accumulator.has_total for accumulator in self.accumulators.values()):
            self.placeholders.show()

    def _follow_edits(self) -> None:
        """Do to the real gradients what the user did to `.grad`: zero_grad(), or assigning a tensor."""
        edits, dropped = self.placeholders.take_edits(), defaultdict(set)
        self.history.note_drop(edits.dropped)
        for _, flat, position in edits.dropped:
            dropped[flat].add(position)
        for flat, positions in dropped.items():
            if flat in self.accumulators:
                self.accumulators[flat].drop(positions)
        if dropped and not any(accumulator.used for accumulator in self.accumulators.values()):
            self.history.backwards = 0
        for ref, gradient in reversed(edits.assigned):  # in the order of a backward pass
            self._add(ref, gradient, self.loss_scale() / len(ref.flat.plan.stages))  # each stage assigns all of it


class _ReduceOperation:
    """One unit's reduction, as the sequencer sees it."""

    prefetch_depth: int | None = None

    def __init__(self, reducer: Reducer, unit: Unit) -> None:
        self._reducer, self._unit = reducer, unit
        self.activity = unit.reduce_activity
        self.finish = reducer.wait

    def issue(self, wanted: bool) -> None:
        self._reducer.start(self._unit, wanted)

    def is_due(self) -> bool:
        return self._reducer.is_due(self._unit)
