"""Runs the user's optimizer on this rank's share of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zerofit.comm.ordering.control import Control
from zerofit.ops import fallback
from zerofit.ops.kernels import Kernels
from zerofit.optim.combined import Combined
from zerofit.optim.kinds import Reach
from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.step.full_tensor_update import FullTensorUpdate
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.step.stand_ins import standing_in
from zerofit.zero.step.streamed_update import StreamedUpdate
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.flat import Flat, Selection
from zerofit.zero.storage.stores import Tiers


class Updater:
    """Measures the reduced gradient, and updates the master weights with it. It owns the hooks on the optimizer.
    `ShardedModel.step` calls it, once the gradient is complete.

    It goes one of three ways:
    - In place, for an element-wise optimizer with all on the device. Nothing is sent or copied.
    - In chunks, for such an optimizer with offloaded or 16-bit state (streamed_update.py).
    - On each parameter's owner, for an optimizer that needs full tensors (full_tensor_update.py).

    What always holds afterwards: this rank's shard of the compute weights is its master weights, rounded.
    """

    def __init__(
        self,
        state: OptimizerState,
        accumulators: dict[Flat, Accumulator],
        plan: Plan,
        tiers: Tiers,
        kernels: Kernels | None,
        *,
        is_first_in_group: bool,
    ) -> None:
        self.state, self.kernels = state, kernels
        self._accumulators, self._policy, self._device = accumulators, plan.policy, tiers.device.compute
        self._is_first_in_group = is_first_in_group
        self.steppers = {Stepper(part, kernels): reach for part, reach in state.reaches.items()}
        if isinstance(state.optimizer, Combined):  # it updates nothing, but a scheduler waits for its step
            self.steppers[Stepper(state.optimizer, None)] = Reach.ELEMENT
        self._full_tensors = FullTensorUpdate(state, accumulators, plan.policy)
        self.streamed = StreamedUpdate(state, accumulators, plan, tiers) if plan.policy.streams_update else None
        # These two are kept, because a step would otherwise spend its time slicing.
        self._operands: dict[Flat, dict[int, Operand]] = {}
        self._spans_in_shard = {
            flat: {fragment.position: fragment.in_span for fragment in flat.layout.fragments(flat.shard)}
            for flat in accumulators
        }

    def update(self, selection: Selection, scale: float) -> None:
        """With the gradients times `scale`, which may overwrite them."""
        self.state.changes += 1
        for stepper, reach in self.steppers.items():
            part = _part_for(stepper, selection)
            if reach is not Reach.ELEMENT:
                is_idle = reach is Reach.MODEL and not self._is_first_in_group
                self._full_tensors.step(stepper, part, scale, idle=is_idle)
            elif self.streamed:
                self.streamed.step(stepper, part, scale)
            else:
                stepper.step(dict(self._operands_of(part)), scale)

    @contextmanager
    def on_owners(self, stepper: Stepper, control: Control, name: str) -> Iterator[None]:
        """On every rank, around a method of an optimizer that needs full tensors."""
        part = _part_for(stepper, {flat: list(range(len(flat.parameters))) for flat in self._accumulators})
        trained = {flat.parameters[at]: flat.master.dtype for flat, positions in part.items() for at in positions}
        held = {flat: positions for flat, positions in part.items() if not flat.is_absent}
        with (
            self._full_tensors.on_owners(stepper, held) as masters,
            standing_in(stepper.optimizer, trained, masters, self._policy, self.state.device, control, name),
        ):
            yield

    def slice_ahead(self, selection: Selection) -> None:
        """Before the host waits for the norm, so that a GPU does not wait for the host after it."""
        if not self.streamed and Reach.ELEMENT in self.state.reaches.values():
            self._operands |= {flat: self._slice(flat) for flat in selection if flat not in self._operands}

    def _operands_of(self, selection: Selection) -> Iterator[tuple[Tensor, Operand]]:
        self.slice_ahead(selection)
        for flat, positions in selection.items():
            operands = self._operands[flat]
            yield from ((flat.parameters[at], operands[at]) for at in positions if at in operands)

    def _slice(self, flat: Flat) -> dict[int, Operand]:
        master, gradient = flat.master.store.load(), self._accumulators[flat].for_update.load()
        rounded = flat.master.rounded.load() if flat.master.rounded else None
        return {
            position: Operand(master[span], gradient[span], None if rounded is None else rounded[span])
            for position, _, span in flat.layout.fragments(flat.local)
        }

    def local_sum_squares(self, selection: Selection) -> Tensor:
        """This rank's part of the gradient's squared norm. Over the world, each element counts once."""
        optimized, sums = set(self.state.parameters()), []
        on_device: list[Tensor] = []
        for flat, positions in selection.items():
            accumulator = self._accumulators[flat]
            if not flat.is_original:
                continue
            if accumulator.known_squares is not None and optimized.issuperset(flat.parameters):
                sums.append(accumulator.known_squares)
            elif accumulator.total.store.tier == "device":
                is_all = len(positions) == len(flat.parameters)  # the padding between them is zero
                on_device += [accumulator.total.load()] if is_all else self._gradients(flat, positions).values()
            else:  # at once, so that only one flat's copy is on the device
                sums.append(fallback.sum_squares(list(self._gradients(flat, positions).values()), self._device))
        all_fp32 = all(gradient.dtype is torch.float32 for gradient in on_device)
        if self.kernels and all_fp32 and self._policy.update_tier == "device":
            sums.append(self.kernels.sum_squares(on_device))
        else:
            sums.append(fallback.sum_squares(on_device, self._device))
        return torch.stack(sums).sum()

    def first_non_finite(self, selection: Selection) -> str | None:
        """The name of a parameter whose gradient is infinite or NaN in this rank's shard."""
        for flat, positions in selection.items():
            for name, gradient in self._gradients(flat, positions).items():
                if not gradient.isfinite().all():
                    return name
        return None

    def _gradients(self, flat: Flat, positions: list[int]) -> dict[str, Tensor]:
        total, spans = self._accumulators[flat].total.load(), self._spans_in_shard[flat]
        return {flat.names[at]: total[spans[at]] for at in positions if at in spans}

    def free(self, flat: Flat) -> None:
        """Give up the buffers of a flat whose parameters are all frozen, where they can be had again."""
        if self._policy.state_tier == "disk":  # a swap file's extents are never handed out again
            return
        self.state.stores[flat].clear()
        self._free_gradient(flat)

    def free_idle_gradients(self) -> None:
        """Give up the device's buffers that hold no gradient. The next backward pass allocates them again."""
        for flat, accumulator in self._accumulators.items():
            if self._policy.gradient_tier == "device" and not (accumulator.used or accumulator.has_total):
                self._free_gradient(flat)

    def _free_gradient(self, flat: Flat) -> None:
        if self._policy.shard_gradients or not self._policy.shared_memory:  # shared memory is handed out only once
            self._operands.pop(flat, None)
            self._accumulators[flat].free()

    def drop_views(self) -> None:
        """Of the stores, and the scratch buffers. The next update makes them again."""
        self._operands.clear()
        if self.streamed:
            self.streamed.scratch.clear()

    def close(self) -> None:
        for stepper in self.steppers:
            stepper.close()
        self.drop_views()
        self.state.close()


def _part_for(stepper: Stepper, selection: Selection) -> Selection:
    own = set(() if isinstance(stepper.optimizer, Combined) else stepper.parameters())
    part = {flat: [at for at in positions if flat.parameters[at] in own] for flat, positions in selection.items()}
    return {flat: positions for flat, positions in part.items() if positions}
