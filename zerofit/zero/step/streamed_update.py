"""The element-wise update for state that is not where it is computed on, or not in fp32.

It goes through each shard in chunks. While one is updated, the next is being read and the last one written.
"""

import copy
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zerofit.device import Transfer
from zerofit.optim.kinds import MOMENTS
from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.layout import Fragment
from zerofit.zero.plan.memory_plan import CHUNKS_IN_FLIGHT, Plan
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored, Tiers

# These cannot clash with the keys of an optimizer's state.
_MASTER, _GRADIENT, _COPY = " master", " gradient", " copy"


@dataclass
class _Chunk:
    flat: Flat
    span: slice  # in the flat's stores
    fragments: list[Fragment]
    slot: int
    arrays: dict[str, Tensor] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)

    def wait(self) -> None:
        while self.transfers:
            self.transfers.pop().wait()


def round_stochastically(values: Tensor, noise: Tensor, target: Tensor) -> None:
    """fp32 to bf16, up or down with the probability that keeps the mean. It overwrites `values`.

    To the nearest, a second moment that should decay by a thousandth in a step would never change.
    """
    target.view(torch.int16).copy_(values.view(torch.int32).add_(noise).bitwise_right_shift_(16))


class StreamedUpdate:
    def __init__(self, plan: Plan, tiers: Tiers, gradients: dict[Flat, Store], flats: Iterable[Flat]) -> None:
        self._policy, self._tiers, self._gradients = plan.policy, tiers, gradients
        self._tier, self._chunk_size = plan.policy.update_tier, plan.chunk_size()
        self.states: dict[Flat, dict[str, Store]] = {flat: {} for flat in flats}
        self.scratch: dict[tuple[str, int | None, torch.dtype], Tensor] = {}
        self.steps = 0

    def _stores(self, flat: Flat) -> dict[str, Store]:
        weights = {_COPY: flat.weights} if flat.has_copy else {}
        return {_MASTER: flat.master, _GRADIENT: self._gradients[flat], **weights, **self.states[flat]}

    def _buffer(self, name: str, slot: int | None, dtype: torch.dtype, chunk: _Chunk) -> Tensor:
        if (name, slot, dtype) not in self.scratch:
            self.scratch[name, slot, dtype] = self._tiers.memory(self._chunk_size, dtype, self._tier)
        return self.scratch[name, slot, dtype][: chunk.span.stop - chunk.span.start]

    def state_store(self, flat: Flat, key: str) -> Store:
        if key not in self.states[flat]:
            halved = self._policy.bf16_moments and key in MOMENTS and flat.master.dtype is torch.float32
            dtype = torch.bfloat16 if halved else flat.master.dtype
            self.states[flat][key] = self._tiers.new(flat.master.size, dtype, self._policy.state_tier)
        return self.states[flat][key]

    def stored(self, flat: Flat, position: int, key: str) -> Stored:
        fragment = flat.layout.fragment(position, flat.owned)
        assert fragment
        return Stored(
            self.state_store(flat, key), fragment.in_span, torch.Size([len(range(flat.master.size)[fragment.in_span])])
        )

    def _chunks(self, selection: dict[Flat, list[int]]) -> Iterator[tuple[Flat, slice, list[Fragment]]]:
        for flat, positions in selection.items():
            for start in range(0, flat.master.size, self._chunk_size):
                stop = min(start + self._chunk_size, flat.master.size)
                span = slice(flat.owned.start + start, flat.owned.start + stop)
                if fragments := [found for at in positions if (found := flat.layout.fragment(at, span))]:
                    yield flat, slice(start, stop), fragments

    def _open(self, chunk: _Chunk, name: str, store: Store, *, read: bool) -> None:
        if (memory := store.memory_in(self._tier)) is not None:
            chunk.arrays[name] = memory[chunk.span]
            return
        chunk.arrays[name] = self._buffer(name, chunk.slot, store.dtype, chunk)
        if read:
            chunk.transfers.append(store.read(chunk.span.start, chunk.arrays[name]))

    def step(self, stepper: Stepper, selection: dict[Flat, list[int]], scale: float) -> None:
        chunks = [_Chunk(*each, index % CHUNKS_IN_FLIGHT) for index, each in enumerate(self._chunks(selection))]
        before: dict[Tensor, dict[str, Any]] = {}
        self.steps += 1
        for index in range(-1, len(chunks)):
            if index + 1 < len(chunks):
                if (reused := index + 1 - CHUNKS_IN_FLIGHT) >= 0:
                    chunks[reused].wait()
                for name, store in self._stores(chunks[index + 1].flat).items():
                    self._open(chunks[index + 1], name, store, read=True)
            if index >= 0:
                chunk = chunks[index]
                chunk.wait()
                self._update(chunk, stepper, before, scale)
                changed = (name for name in chunk.arrays if name != _GRADIENT)
                chunk.transfers = [
                    self._stores(chunk.flat)[name].write(chunk.span.start, chunk.arrays[name]) for name in changed
                ]
        for chunk in chunks:
            chunk.wait()
        if not chunks:
            stepper.step({}, scale)

    def _update(self, chunk: _Chunk, stepper: Stepper, before: dict[Tensor, dict[str, Any]], scale: float) -> None:
        flat, arrays, state = chunk.flat, chunk.arrays, stepper.optimizer.state
        wide: dict[str, Tensor] = {}

        def widened(key: str) -> Tensor:
            if key not in arrays:  # the optimizer has just made this kind of state
                self._open(chunk, key, self.state_store(flat, key), read=False)
            if key not in wide:
                dtype = flat.master.dtype
                wide[key] = (
                    arrays[key]
                    if arrays[key].dtype == dtype
                    else self._buffer(key, None, dtype, chunk).copy_(arrays[key])
                )
            return wide[key]

        operands = {}
        for position, _, span in chunk.fragments:
            parameter = flat.parameters[position]
            # Each chunk of a parameter starts from the state before the step, so its step count advances once.
            state[parameter] = {
                key: widened(key)[span] if isinstance(value, Stored) else copy.deepcopy(value)
                for key, value in before.setdefault(parameter, state.get(parameter, {})).items()
            }
            operands[parameter] = Operand(
                arrays[_MASTER][span], arrays[_GRADIENT][span], arrays[_COPY][span] if flat.has_copy else None
            )
        stepper.step(operands, scale)
        for position, _, span in chunk.fragments:
            entry = state[flat.parameters[position]]
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim():
                    if value.data_ptr() != widened(key)[span].data_ptr():
                        widened(key)[span] = value
                    entry[key] = self.stored(flat, position, key)
        for key, values in wide.items():
            if values is not arrays[key]:
                round_stochastically(
                    values, self._noise(f"{flat.names[0]} {chunk.span.start} {key}", values), arrays[key]
                )

    def _noise(self, place: str, like: Tensor) -> Tensor:
        """A window on one fixed table. It depends on the step and the place alone, so replicas stay equal."""
        if (key := ("noise", None, torch.int32)) not in self.scratch:
            generator = torch.Generator(like.device).manual_seed(0)
            table = self._tiers.memory(2 * self._chunk_size, torch.int32, self._tier)
            self.scratch[key] = table.random_(1 << 16, generator=generator)
        start = zlib.crc32(f"{self.steps} {place}".encode()) % self._chunk_size
        return self.scratch[key][start : start + like.numel()]
