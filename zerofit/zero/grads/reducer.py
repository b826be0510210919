"""The one gradient path: from autograd into the accumulators, and from there to the rank that owns each shard."""

import functools
from collections import defaultdict
from collections.abc import Container, Iterator
from contextlib import contextmanager

from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.comm.transports.base import Wait
from zerofit.errors import ZerofitError
from zerofit.zero.grads.placeholder import PLAIN_BACKWARD, HiddenGradient
from zerofit.zero.plan.units import ROOT
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.flat import Flat, Unit


class _Reduction:
    """One unit's reduction, as the sequencer sees it."""

    lead: int | None = None

    def __init__(self, gradients: "Gradients", unit: Unit, accumulators: list[Accumulator]) -> None:
        self._gradients, self.accumulators = gradients, accumulators
        self.activity = f"reducing the gradients of {unit.name}"
        self.settle = gradients.finish

    def issue(self, wanted: bool) -> None:
        self._gradients.start(self, wanted)

    def is_due(self) -> bool:
        return any(accumulator.has_unsent for accumulator in self.accumulators)


class Gradients:
    def __init__(
        self, units: list[Unit], accumulators: dict[Flat, Accumulator], sequencer: Sequencer, *, sharded: bool
    ) -> None:
        self.accumulators, self._sequencer, self._sharded = accumulators, sequencer, sharded
        self._reductions = [
            _Reduction(self, unit, [self.accumulators[flat] for flat in unit.flats if flat.plan.trainable])
            for unit in units
        ]
        self._numbers = [sequencer.register(reduction) for reduction in self._reductions]
        self._in_flight: tuple[_Reduction, list[Wait]] | None = None
        self._current: int | None = None
        self._sends_early = False
        self._factor: float | None = None
        self.loss_scale = 1.0
        """What the accumulated gradients are multiplied by."""

        with torch_internals.unguarded():
            self._entries = [
                (unit.index, flat, position, parameter, HiddenGradient(parameter, flat.names[position]))
                for unit in units
                for flat in unit.flats
                for position, parameter in enumerate(flat.parameters)
                if parameter.requires_grad
            ]
            self._handles = [
                parameter.register_post_accumulate_grad_hook(functools.partial(self._arrive, index, flat, position))
                for index, flat, position, parameter, _ in self._entries
            ]
        self._hidden = False

    @contextmanager
    def receiving(self, loss_scale: float, *, send_early: bool) -> Iterator[None]:
        """Around a backward pass. The loss may be another engine's, with another scale."""
        self._sends_early = send_early or self._sharded
        try:
            self.take_edits()
            self._factor = self.loss_scale / loss_scale
            yield
            if self._sends_early:
                self.flush()
        finally:
            self._factor = self._current = None
            self._sends_early = False
            self._hide()

    def _arrive(self, index: int, flat: Flat, position: int, parameter: Tensor) -> None:
        with torch_internals.unguarded():
            gradient, parameter.grad = parameter.grad, None
        if gradient is None:
            return
        if self._factor is None:
            raise ZerofitError(f"{flat.names[position]} {PLAIN_BACKWARD}")
        self._add(index, flat, position, gradient, self._factor)

    def _add(self, index: int, flat: Flat, position: int, gradient: Tensor, factor: float) -> None:
        if flat not in self.accumulators:  # an engine without an optimizer
            return
        self.turn_to(index)
        if self._in_flight and self._in_flight[0] is self._reductions[index] and not self._sharded:
            self.finish()  # the reduction is still reading this very buffer
        gradient = gradient.detach()
        self.accumulators[flat].add(position, gradient if factor == 1 else gradient * factor)

    def turn_to(self, index: int) -> None:
        """Backward has reached this unit, so it is most likely done with the one before."""
        if index in (ROOT, self._current):
            return
        before, self._current = self._current, index
        if before is not None and (self._sends_early or self._sharded):
            self._send(before)

    def flush(self) -> None:
        for index in reversed(range(len(self._reductions))):
            self._send(index)
        self._current = None

    def _send(self, index: int) -> None:
        if self._reductions[index].is_due():
            self._sequencer.request(self._numbers[index])

    def start(self, reduction: _Reduction, wanted: bool) -> None:
        self.finish()
        self._in_flight = (reduction, [each.send(wanted, reduction.activity) for each in reduction.accumulators])

    def finish(self) -> None:
        in_flight, self._in_flight = self._in_flight, None
        for finish in in_flight[1] if in_flight else ():
            finish()

    def take_edits(self) -> None:
        """Follow what the user did to `.grad` since the last backward: zero_grad(), or assigning a tensor."""
        assigned, dropped = [], defaultdict(list)
        with torch_internals.unguarded():
            for index, flat, position, parameter, hidden in self._entries:
                found, parameter.grad = parameter.grad, None
                if found is hidden and not hidden.zeroed:
                    continue
                if (self._hidden or found is not None) and flat in self.accumulators:
                    dropped[self.accumulators[flat]].append(position)
                if found is not None and not isinstance(found, HiddenGradient):
                    assigned.append((index, flat, position, found.clone()))
        for accumulator, positions in dropped.items():
            accumulator.drop(positions)
        self._hidden = False
        for entry in reversed(assigned):
            self._add(*entry, self.loss_scale)

    def settle_for_reading(self) -> None:
        """Just before a meeting, after which the totals are the whole gradient."""
        self.take_edits()
        self.flush()
        self._hide()

    def _hide(self) -> None:
        self._hidden = any(each.used or each.has_total for each in self.accumulators.values())
        if self._hidden:
            with torch_internals.unguarded():
                for *_, parameter, hidden in self._entries:
                    hidden.zeroed = False
                    parameter.grad = hidden

    def clear(self, optimized: Container[Tensor] | None = None) -> None:
        """A step clears what it has `optimized`. Other gradients stay hidden, so a second optimizer gets an error."""
        self.finish()
        for accumulator in self.accumulators.values():
            accumulator.clear()
        self._uncover()
        with torch_internals.unguarded():
            for *_, parameter, hidden in self._entries:
                if optimized is not None and parameter not in optimized and parameter.requires_grad:
                    parameter.grad = hidden

    def _uncover(self) -> None:
        self._hidden, self._current = False, None
        with torch_internals.unguarded():
            for *_, parameter, _ in self._entries:
                parameter.grad = None

    def close(self) -> None:
        self._uncover()
        for handle in self._handles:
            handle.remove()
