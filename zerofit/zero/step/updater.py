"""The optimizer step on sharded state: the gradient's norm, the update, and bringing new weights to every rank."""

from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.comm.transports.base import Transport
from zerofit.ops import fallback
from zerofit.ops.kernels import Kernels
from zerofit.optim.combined import Combined
from zerofit.optim.kinds import Reach, cost_of_update
from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.step.full_tensor_update import WholeUpdate
from zerofit.zero.step.owners import Owners
from zerofit.zero.step.streamed_update import StreamedUpdate
from zerofit.zero.storage.accumulator import Accumulator, WholeAccumulator
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored, Tiers

T = TypeVar("T")
Selection = dict[Flat, list[int]]
"""The parameters that a step updates, by their positions: those in the optimizer that some rank used."""
Reaches = dict[Optimizer, Reach]
"""The optimizer, or its parts, with what each must see at once."""


class _MadeOnDemand(dict[Flat, T]):
    def __init__(self, make: Callable[[Flat], T]) -> None:
        self._make = make

    def __missing__(self, flat: Flat) -> T:
        return self.setdefault(flat, self._make(flat))


class Updater:
    def __init__(
        self,
        optimizer: Optimizer,
        reaches: Reaches,
        accumulators: dict[Flat, Accumulator],
        plan: Plan,
        transport: Transport,
        tiers: Tiers,
        kernels: Kernels | None,
    ) -> None:
        self.optimizer, self.reaches, self.kernels = optimizer, reaches, kernels
        self._accumulators, self._policy, self._transport, self._tiers = accumulators, plan.policy, transport, tiers
        self._steppers = {Stepper(part, kernels): reach for part, reach in reaches.items()}
        if optimizer not in reaches:
            self._steppers[Stepper(optimizer, None)] = Reach.ELEMENT
        costs = {
            parameter: cost_of_update(stepper.optimizer, parameter.shape)
            for stepper, reach in self._steppers.items()
            for parameter in stepper.parameters()
            if reach is Reach.TENSOR
        }
        self._owners = Owners(list(accumulators), transport, costs)
        self._gradients = gradients = _MadeOnDemand(self._gradient_store)
        self.whole = WholeUpdate(self._owners, gradients, plan.policy, tiers)
        self.streamed = StreamedUpdate(plan, tiers, gradients, accumulators) if plan.policy.streams_update else None
        # Made once, because a step would otherwise spend its time slicing.
        self._operands = _MadeOnDemand(self._slice)
        self._in_shard = {
            flat: {f.position: f.in_span for f in flat.layout.fragments(flat.shard)} for flat in accumulators
        }
        for part, reach in reaches.items():
            self._shard_existing_state(part, reach)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def state_of(self, parameter: Tensor) -> dict[str, Any]:
        return next((s.optimizer.state[parameter] for s in self._steppers if parameter in s.optimizer.state), {})

    def has_owner(self, parameter: Tensor) -> bool:
        return any(
            reach is not Reach.ELEMENT and parameter in set(s.parameters()) for s, reach in self._steppers.items()
        )

    def holds_state(self, flat: Flat, position: int, reach: Reach) -> bool:
        if reach is Reach.ELEMENT:
            return flat.layout.fragment(position, flat.owned) is not None
        return self._owners.of[flat][position] == self._transport.link.rank

    def new_state_store(self, flat: Flat, key: str) -> Store:
        """For one kind of element-wise state of all of a flat's parameters."""
        if self.streamed:
            return self.streamed.state_store(flat, key)
        return self._tiers.new(flat.master.size, flat.master.dtype, "device")

    def state_in(self, store: Store, flat: Flat, position: int) -> Tensor | Stored:
        """What stands in the optimizer's state for a parameter's fragment of such a store."""
        fragment = flat.layout.fragment(position, flat.owned)
        assert fragment
        span = fragment.in_span
        return Stored(store, span, torch.Size([span.stop - span.start])) if self.streamed else store.load()[span]

    def close(self) -> None:
        for stepper in self._steppers:
            stepper.close()

    def _gradient_store(self, flat: Flat) -> Store:
        """It covers the flat's owned span: the shard, or all of it where the optimizer's state is not sharded."""
        total = (each := self._accumulators[flat]).total
        return self._tiers.on_device(each.whole[flat.owned]) if isinstance(each, WholeAccumulator) else total

    def forget(self, frozen: Collection[Tensor]) -> None:
        """Drop their state, and the buffers of each flat that has no other parameters."""
        for optimizer in self.reaches:
            for parameter in frozen:
                optimizer.state.pop(parameter, None)
        if self._policy.state_tier == "disk":  # a swap file's extents are never handed out again
            return
        for flat, accumulator in self._accumulators.items():
            if all(parameter in frozen for parameter in flat.parameters):
                if self.streamed:
                    self.streamed.states[flat].clear()
                if self._policy.shard_gradients or not self._policy.shared_memory:  # nor is shared memory
                    self._gradients.pop(flat, None)
                    self._operands.pop(flat, None)
                    accumulator.free()

    def _slice(self, flat: Flat) -> dict[int, Operand]:
        master, gradient, weights = flat.master.load(), self._gradients[flat].load(), flat.weights.load()
        return {
            position: Operand(master[span], gradient[span], weights[span] if flat.has_copy else None)
            for position, _, span in flat.layout.fragments(flat.owned)
        }

    def _shard_existing_state(self, optimizer: Optimizer, reach: Reach) -> None:
        """Adagrad has state from the start, and a user may have loaded some."""
        for flat in self._accumulators:
            for position, parameter in enumerate(flat.parameters):
                state = optimizer.state.pop(parameter, None)
                fragment = flat.layout.fragment(position, flat.owned) if reach is Reach.ELEMENT else None
                if not state or not self.holds_state(flat, position, reach):
                    continue
                for key, value in state.items():
                    if not isinstance(value, Tensor) or not (
                        value.dim() or (not flat.shapes[position] and key != "step")
                    ):
                        continue
                    if value.is_meta:
                        value = torch.full(value.shape, optimizer.defaults.get("initial_accumulator_value", 0.0))
                    if split := flat.splits[position]:
                        value = split.take(value)
                    value = value.reshape(-1)[fragment.in_parameter] if fragment else value
                    dtype = flat.master.dtype if value.is_floating_point() else value.dtype
                    state[key] = value.to(self.whole.device, dtype, copy=True)
                    if fragment and self.streamed:
                        state[key] = self.streamed.stored(flat, position, key)
                        state[key].save(value)
                self.whole.put_away(state, {})
                optimizer.state[parameter] = state

    def shard_gradients(self, flat: Flat, positions: list[int]) -> dict[str, Tensor]:
        total, spans = self._accumulators[flat].total.load(), self._in_shard[flat]
        return {flat.names[at]: total[spans[at]] for at in positions if at in spans}

    def local_sum_squares(self, selection: Selection, device: torch.device) -> Tensor:
        optimized, sums = set(self.parameters()), []
        at_hand: list[Tensor] = []
        for flat, positions in selection.items():
            accumulator = self._accumulators[flat]
            if not flat.is_original:  # another rank counts it
                continue
            if accumulator.known_squares is not None and optimized.issuperset(flat.parameters):
                sums.append(accumulator.known_squares)
            elif accumulator.total.tier == "device":
                at_hand += self.shard_gradients(flat, positions).values()
            else:
                sums.append(fallback.sum_squares(list(self.shard_gradients(flat, positions).values()), device))
        usable = self._policy.update_tier == "device" and all(each.dtype is torch.float32 for each in at_hand)
        sums.append(
            self.kernels.sum_squares(at_hand) if self.kernels and usable else fallback.sum_squares(at_hand, device)
        )
        return torch.stack(sums).sum()

    def update(self, selection: Selection, scale: float) -> None:
        if not self._policy.shard_optimizer:
            self._share([(flat, self._gradients[flat].load()) for flat in selection], "gradients")
        for stepper, reach in self._steppers.items():
            its = set(() if isinstance(stepper.optimizer, Combined) else stepper.parameters())
            part = {
                flat: [at for at in positions if flat.parameters[at] in its] for flat, positions in selection.items()
            }
            part = {flat: positions for flat, positions in part.items() if positions}
            if reach is not Reach.ELEMENT:
                self.whole.step(stepper, part, scale, idle=reach is Reach.MODEL and self._transport.link.rank > 0)
            elif self.streamed:
                self.streamed.step(stepper, part, scale)
            else:
                found = (
                    (flat, at) for flat, positions in part.items() for at in positions if at in self._operands[flat]
                )
                stepper.step({flat.parameters[at]: self._operands[flat][at] for flat, at in found}, scale)
        if self._policy.shard_optimizer and not (self._policy.shard_weights or self._policy.maps_weights):
            self._share([(flat, flat.whole) for flat in selection if flat.whole is not None], "new weights")
        # Autograd can then tell that a graph from before this step is stale.
        torch.autograd.graph.increment_version(
            [flat.parameters[position] for flat, positions in selection.items() for position in positions]
        )

    def _share(self, wholes: list[tuple[Flat, Tensor]], what: str) -> None:
        waits = [
            self._transport.all_gather(whole, whole[flat.shard], f"sharing the {what} of {flat.names[0]}")
            for flat, whole in wholes
        ]
        for wait in waits:
            wait()
