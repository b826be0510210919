"""The optimizer step on sharded state: the gradient's norm, the update, and bringing new weights to every rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.comm.transport import Transport
from zerofit.ops import fallback
from zerofit.ops.kernels import Kernels
from zerofit.optim.combined import Combined
from zerofit.optim.kinds import Reach, cost_of_update
from zerofit.optim.stepper import Piece, Stepper
from zerofit.zero.accumulator import Accumulator, WholeAccumulator
from zerofit.zero.flat import Flat
from zerofit.zero.owners import Owners
from zerofit.zero.policy import Policy

Selection = dict[Flat, list[int]]
"""The parameters that a step updates, by their positions: those in the optimizer that some rank used."""
Reaches = dict[Optimizer, Reach]
"""The optimizer, or its parts, with what each must see at once."""


@dataclass(frozen=True)
class _Slices:
    """Views that stay valid for the engine's life, made once because a step would otherwise spend its time here."""

    shard_gradients: dict[int, Tensor]
    pieces: dict[int, Piece]


class Updater:
    def __init__(
        self,
        optimizer: Optimizer,
        reaches: Reaches,
        accumulators: dict[Flat, Accumulator],
        policy: Policy,
        transport: Transport,
        kernels: Kernels | None,
    ) -> None:
        self.optimizer, self.kernels = optimizer, kernels
        self._accumulators, self._policy, self._transport = accumulators, policy, transport
        self._slices = {flat: self._slice(flat) for flat in accumulators}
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

    def close(self) -> None:
        for stepper in self._steppers:
            stepper.close()

    def _gradient_for_update(self, flat: Flat) -> Tensor:
        accumulator = self._accumulators[flat]
        replicated = isinstance(accumulator, WholeAccumulator) and not self._policy.shard_optimizer
        return accumulator.whole if replicated else accumulator.total  # type: ignore[attr-defined]

    def _slice(self, flat: Flat) -> _Slices:
        total, gradient = self._accumulators[flat].total, self._gradient_for_update(flat)
        pieces = {
            position: Piece(flat.master[span], gradient[span], flat.weights[span] if flat.has_copy else None)
            for position, _, span in flat.layout.fragments(flat.owned)
        }
        return _Slices({position: total[span] for position, _, span in flat.layout.fragments(flat.shard)}, pieces)

    def _shard_existing_state(self, optimizer: Optimizer, reach: Reach) -> None:
        """Adagrad has state from the start, and a user may have loaded some."""
        for flat in self._accumulators:
            for position, parameter in enumerate(flat.parameters):
                state = optimizer.state.pop(parameter, None)
                fragment = flat.layout.fragment(position, flat.owned) if reach is Reach.ELEMENT else None
                is_owner = reach is not Reach.ELEMENT and self._owners.of[flat][position] == self._transport.link.rank
                if not state or not (fragment or is_owner):
                    continue
                for key, value in state.items():
                    if isinstance(value, Tensor) and (value.dim() or (not flat.shapes[position] and key != "step")):
                        value = value.reshape(-1)[fragment.in_parameter] if fragment else value
                        dtype = flat.master.dtype if value.is_floating_point() else value.dtype
                        state[key] = value.to(flat.master.device, dtype, copy=True)
                optimizer.state[parameter] = state

    def shard_gradients(self, selection: Selection) -> Iterator[tuple[str, Tensor]]:
        for flat, positions in selection.items():
            gradients = self._slices[flat].shard_gradients
            yield from ((flat.names[at], gradients[at]) for at in positions if at in gradients)

    def local_sum_squares(self, selection: Selection, device: torch.device) -> Tensor:
        gradients = [gradient for _, gradient in self.shard_gradients(selection)]
        if self.kernels and all(gradient.dtype is torch.float32 for gradient in gradients):
            return self.kernels.sum_squares(gradients)
        return fallback.sum_squares(gradients, device)

    def update(self, selection: Selection, scale: float) -> None:
        if not self._policy.shard_optimizer:
            self._share([(flat, self._gradient_for_update(flat)) for flat in selection], "gradients")
        for stepper, reach in self._steppers.items():
            its = set(() if isinstance(stepper.optimizer, Combined) else stepper.parameters())
            part = {
                flat: [at for at in positions if flat.parameters[at] in its] for flat, positions in selection.items()
            }
            part = {flat: positions for flat, positions in part.items() if positions}
            if reach is Reach.ELEMENT:
                self._update_fragments(stepper, part, scale)
            else:
                self._update_whole_tensors(
                    stepper, part, scale, idle=reach is Reach.MODEL and self._transport.link.rank > 0
                )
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

    def _update_fragments(self, stepper: Stepper, selection: Selection, scale: float) -> None:
        pieces = {
            flat.parameters[position]: piece
            for flat, positions in selection.items()
            for position in positions
            if (piece := self._slices[flat].pieces.get(position))
        }
        stepper.step(pieces, scale)

    def _update_whole_tensors(self, stepper: Stepper, selection: Selection, scale: float, *, idle: bool) -> None:
        owners, masters, pieces = self._owners, {}, {}
        for flat, positions in selection.items():
            flat.sync_master()
            masters[flat] = owners.collect(flat, positions, flat.master)
            for position, gradient in owners.collect(flat, positions, self._accumulators[flat].total).items():
                pieces[flat.parameters[position]] = Piece(masters[flat][position], gradient)
        if not idle:
            stepper.step(pieces, scale)
        for flat, positions in selection.items():
            owners.scatter(flat, positions, flat.master, masters.pop(flat))
            if flat.has_copy:
                flat.weights.copy_(flat.master)
