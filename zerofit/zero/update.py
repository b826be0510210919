"""The optimizer step on sharded state: the gradient's norm, the update, and bringing new weights to every rank."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from zerofit.comm.transport import Transport
from zerofit.ops import fallback
from zerofit.ops.kernels import Kernels
from zerofit.optim.kinds import is_elementwise
from zerofit.optim.stepper import Piece, Stepper
from zerofit.zero.accumulator import Accumulator, WholeAccumulator
from zerofit.zero.flat import Flat
from zerofit.zero.owners import Owners
from zerofit.zero.policy import Policy

Selection = dict[Flat, list[int]]
"""The parameters that a step updates, by their positions: those in the optimizer that some rank used."""


@dataclass(frozen=True)
class _Slices:
    """Views that stay valid for the engine's life, made once because a step would otherwise spend its time here."""

    shard_gradients: dict[int, Tensor]
    pieces: dict[int, Piece]


class Updater:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        accumulators: dict[Flat, Accumulator],
        policy: Policy,
        transport: Transport,
        kernels: Kernels | None,
    ) -> None:
        self._accumulators, self._policy, self._transport, self._kernels = (accumulators, policy, transport, kernels)
        self._slices = {flat: self._slice(flat) for flat in accumulators}
        self.owners = None if is_elementwise(optimizer) else Owners(list(accumulators), transport, torch.Size.numel)
        self._shard_existing_state(optimizer)
        self.stepper = Stepper(optimizer, kernels)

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

    def _shard_existing_state(self, optimizer: torch.optim.Optimizer) -> None:
        """Adagrad has state from the start, and a user may have loaded some."""
        for flat in self._accumulators:
            for position, parameter in enumerate(flat.parameters):
                state = optimizer.state.pop(parameter, None)
                fragment = flat.layout.fragment(position, flat.owned)
                mine = self.owners.of[flat][position] == self._transport.link.rank if self.owners else fragment
                if not state or not mine:
                    continue
                for key, value in state.items():
                    if not isinstance(value, Tensor) or (not value.dim() and (flat.shapes[position] or key == "step")):
                        continue
                    if fragment and not self.owners:
                        value = value.reshape(-1)[fragment.in_parameter]
                    dtype = flat.master.dtype if value.is_floating_point() else value.dtype
                    state[key] = value.to(flat.master.device, dtype, copy=True)
                optimizer.state[parameter] = state

    def shard_gradients(self, selection: Selection) -> Iterator[tuple[str, Tensor]]:
        for flat, positions in selection.items():
            gradients = self._slices[flat].shard_gradients
            yield from ((flat.names[at], gradients[at]) for at in positions if at in gradients)

    def local_sum_squares(self, selection: Selection, device: torch.device) -> Tensor:
        gradients = [gradient for _, gradient in self.shard_gradients(selection)]
        if self._kernels and all(gradient.dtype is torch.float32 for gradient in gradients):
            return self._kernels.sum_squares(gradients)
        return fallback.sum_squares(gradients, device)

    def update(self, selection: Selection, scale: float) -> None:
        if not self._policy.shard_optimizer:
            self._share([(flat, self._gradient_for_update(flat)) for flat in selection], "gradients")
        if self.owners:
            self._update_whole_tensors(self.owners, selection, scale)
        else:
            pieces = {
                flat.parameters[position]: piece
                for flat, positions in selection.items()
                for position in positions
                if (piece := self._slices[flat].pieces.get(position))
            }
            self.stepper.step(pieces, scale)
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

    def _update_whole_tensors(self, owners: Owners, selection: Selection, scale: float) -> None:
        masters, pieces = {}, {}
        for flat, positions in selection.items():
            flat.sync_master()
            masters[flat] = owners.collect(flat, positions, flat.master)
            for position, gradient in owners.collect(flat, positions, self._accumulators[flat].total).items():
                pieces[flat.parameters[position]] = Piece(masters[flat][position], gradient)
        self.stepper.step(pieces, scale)
        for flat, positions in selection.items():
            owners.scatter(flat, positions, flat.master, masters.pop(flat))
            if flat.has_copy:
                flat.weights.copy_(flat.master)
