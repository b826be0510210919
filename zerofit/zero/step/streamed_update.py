"""The element-wise update for state that is not where it is computed on, or not in fp32."""

import copy
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from zerofit.device import Transfer
from zerofit.optim.stepper import Operand, Stepper
from zerofit.zero.plan.layout import Fragment
from zerofit.zero.plan.memory_plan import CHUNKS_IN_FLIGHT, Plan
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.flat import Flat, Selection
from zerofit.zero.storage.stores import Store, Stored, Tiers

# These cannot clash with the keys of an optimizer's state.
_MASTER, _GRADIENT, _ROUNDED = " master", " gradient", " rounded"


@dataclass
class _Chunk:
    flat: Flat
    span: slice  # in the flat's stores
    fragments: list[Fragment]
    slot: int  # which set of scratch buffers it uses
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
    """Goes through each shard in chunks. While one is updated, the next is being read and the last one written, so it
    owns three sets of scratch buffers."""

    def __init__(self, state: OptimizerState, accumulators: dict[Flat, Accumulator], plan: Plan, tiers: Tiers) -> None:
        self._state, self._accumulators, self._tiers = state, accumulators, tiers
        self._tier, self._chunk_size = plan.policy.update_tier, plan.chunk_size()
        self.scratch: dict[tuple[str, int | None, torch.dtype], Tensor] = {}

    def step(self, stepper: Stepper, selection: Selection, scale: float) -> None:
        chunks = self._cut(selection)
        before: dict[Tensor, dict[str, Any]] = {}
        self._state.roundings += 1
        if not chunks:  # an empty step still tells torch's schedulers that there was one
            stepper.step({}, scale)
            return
        self._start_reading(chunks, 0)
        for index, chunk in enumerate(chunks):
            if index + 1 < len(chunks):
                self._start_reading(chunks, index + 1)
            chunk.wait()
            self._update(chunk, stepper, before, scale)
            self._start_writing(chunk)
        for chunk in chunks:
            chunk.wait()
        if stepper.has_kernel:  # only new state was rounded here
            self.scratch = {key: buffer for key, buffer in self.scratch.items() if key[1] is not None}

    def _cut(self, selection: Selection) -> list[_Chunk]:
        chunks: list[_Chunk] = []
        for flat, positions in selection.items():
            size = flat.master.store.size
            for start in range(0, size, self._chunk_size):
                stop = min(start + self._chunk_size, size)
                in_layout = slice(flat.local.start + start, flat.local.start + stop)
                if fragments := [found for at in positions if (found := flat.layout.fragment(at, in_layout))]:
                    chunks.append(_Chunk(flat, slice(start, stop), fragments, len(chunks) % CHUNKS_IN_FLIGHT))
        return chunks

    def _stores(self, flat: Flat) -> dict[str, Store]:
        stores = {_MASTER: flat.master.store, _GRADIENT: self._accumulators[flat].for_update.store}
        if flat.master.rounded:
            stores[_ROUNDED] = flat.master.rounded
        return stores | self._state.stores[flat]

    def _start_reading(self, chunks: list[_Chunk], index: int) -> None:
        if index >= CHUNKS_IN_FLIGHT:  # that chunk had these buffers, and may still be writing from them
            chunks[index - CHUNKS_IN_FLIGHT].wait()
        chunk = chunks[index]
        for name, store in self._stores(chunk.flat).items():
            self._open(chunk, name, store, read=True)

    def _start_writing(self, chunk: _Chunk) -> None:
        stores = self._stores(chunk.flat)
        for name, values in chunk.arrays.items():
            if name != _GRADIENT:
                chunk.transfers.append(stores[name].write(chunk.span.start, values))

    def _open(self, chunk: _Chunk, name: str, store: Store, *, read: bool) -> None:
        if (memory := store.memory_in(self._tier)) is not None:
            chunk.arrays[name] = memory[chunk.span]
            return
        chunk.arrays[name] = self._buffer(name, chunk.slot, store.dtype, chunk)
        if read:
            chunk.transfers.append(store.read(chunk.span.start, chunk.arrays[name]))

    def _buffer(self, name: str, slot: int | None, dtype: torch.dtype, chunk: _Chunk) -> Tensor:
        if (name, slot, dtype) not in self.scratch:
            self.scratch[name, slot, dtype] = self._tiers.memory(self._chunk_size, dtype, self._tier)
        return self.scratch[name, slot, dtype][: chunk.span.stop - chunk.span.start]

    def _update(self, chunk: _Chunk, stepper: Stepper, before: dict[Tensor, dict[str, Any]], scale: float) -> None:
        flat, arrays, entries = chunk.flat, chunk.arrays, stepper.optimizer.state
        wide: dict[str, Tensor] = {}

        def widened(key: str) -> Tensor:
            """The chunk of this state, in the type of the master weights."""
            if key not in arrays:  # the optimizer has just made this kind of state
                self._open(chunk, key, self._state.store_for(flat, key), read=False)
            if key not in wide:
                wide[key] = arrays[key]
                if arrays[key].dtype != flat.master.dtype:
                    wide[key] = self._buffer(key, None, flat.master.dtype, chunk).copy_(arrays[key])
            return wide[key]

        # A kernel widens and rounds bf16 state itself.
        for_stepper = arrays.__getitem__ if stepper.has_kernel and flat.master.dtype is torch.float32 else widened
        operands, seed = {}, zlib.crc32(f"{self._state.roundings} {flat.names[0]}".encode()) + chunk.span.start
        for position, _, span in chunk.fragments:
            parameter = flat.parameters[position]
            # Each chunk of a parameter starts from the state before the step, so its step count advances once.
            entries[parameter] = {
                key: for_stepper(key)[span] if isinstance(value, Stored) else copy.deepcopy(value)
                for key, value in before.setdefault(parameter, entries.get(parameter, {})).items()
            }
            rounded = arrays[_ROUNDED][span] if _ROUNDED in arrays else None
            operands[parameter] = Operand(arrays[_MASTER][span], arrays[_GRADIENT][span], rounded, seed + span.start)
        stepper.step(operands, scale)

        for position, _, span in chunk.fragments:
            entry = entries[flat.parameters[position]]
            for key, value in entry.items():
                if isinstance(value, Tensor) and value.dim():
                    given = (each[key][span].data_ptr() for each in (wide, arrays) if key in each)
                    if value.data_ptr() not in given:  # the optimizer made a new tensor
                        widened(key)[span] = value
                    entry[key] = self._state.entry_in(self._state.store_for(flat, key), flat, position)
        for key, values in wide.items():
            if values is not arrays[key]:
                noise = self._noise(f"{flat.names[0]} {chunk.span.start} {key}", values)
                round_stochastically(values, noise, arrays[key])

    def _noise(self, place: str, like: Tensor) -> Tensor:
        """A window on one fixed table. It depends on the step and the place alone, so replicas stay equal."""
        if (key := ("noise", None, torch.int32)) not in self.scratch:
            generator = torch.Generator(like.device).manual_seed(0)
            table = self._tiers.memory(2 * self._chunk_size, torch.int32, self._tier)
            self.scratch[key] = table.random_(1 << 16, generator=generator)
        start = zlib.crc32(f"{self._state.roundings} {place}".encode()) % self._chunk_size
        return self.scratch[key][start : start + like.numel()]
