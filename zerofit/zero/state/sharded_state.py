"""A sharded model's state, for all code that is not a pass or a step."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control, Message, received_like
from zerofit.low_precision.wrappers import is_wrapper, with_parts
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.init.replicated import share_buffers
from zerofit.zero.params.sync import WeightSync
from zerofit.zero.plan.policy import Policy
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.table import ParameterTable

BUILT_IN_KINDS = ("weight", "gradient")


class PerParameterState(NamedTuple):
    """A value for each trainable weight, such as an average or a mask. The public API calls it a companion.

    It is sharded over the weights' group at every stage, and lies in the tier of the master weights.
    """

    arrays: dict[Flat, ShardedArray]
    fill: float | None
    """What it starts from. None is the weights."""

    def reset(self) -> None:
        for flat, array in self.arrays.items():
            with array.editing() as values:
                if self.fill is None:
                    values.copy_(flat.master.shard_of(flat.master.load()))
                else:
                    values.fill_(self.fill)


@dataclass
class ShardedState:
    """All that checkpoints, export, the training methods and the user's own reads and writes see of a sharded model.
    It owns the per-parameter state.

    Each kind of state is a `ShardedArray` for each flat. The arrays are up to date only after `flush_weights` or
    `flush_gradients`, and until the next pass. Call every method but `array` and `has_gradient` on all ranks.
    """

    table: ParameterTable
    optimizer: OptimizerState | None
    mesh: Mesh
    control: Control
    tiers: Tiers
    _policy: Policy
    _weight_sync: WeightSync
    _reducer: Reducer
    _stage_of_buffer: Mapping[str, int]
    per_parameter: dict[str, PerParameterState] = field(default_factory=dict)
    is_half_updated: bool = False
    """From the start of an update to its end, which an error may have prevented."""

    @property
    def rank(self) -> int:
        return self.mesh.rank

    @property
    def device(self) -> torch.device:
        return self.tiers.device.compute

    @property
    def was_cut_short(self) -> bool:
        """Whether this rank's gradient has a part of a backward pass that raised."""
        return self._reducer.history.was_cut_short

    # Reading

    def flush_weights(self, name: str, message: Any = None) -> dict[int, Any]:
        """A rendezvous, after which the master weights have what the user wrote. Gives the ranks' messages."""
        return self._weight_sync.flush(name, message)

    def share_buffers(self) -> None:
        """After a flush, for whoever reads the whole state_dict."""
        share_buffers(self.table.module, self._stage_of_buffer, self.mesh.pipeline)

    def flush_gradients(self, name: str, describe: Callable[[], Message]) -> dict[int, Message]:
        """The same, and the gradient so far is complete too. `describe` makes the message, once this rank's own
        gradients are in."""
        self._reducer.send_remaining()
        self._reducer.show_placeholders()
        mine, history = describe(), self._reducer.history
        reports = self._weight_sync.flush(name, (mine, history.digest()))
        history.check(name, {rank: digest for rank, (_, digest) in reports.items()})
        self._reducer.averager.average_the_rest(name)
        return {rank: received_like(mine, message) for rank, (message, _) in reports.items()}

    def array(self, flat: Flat, kind: str) -> ShardedArray:
        """`kind` is "weight" for the master weights, "gradient", or the name of some per-parameter state."""
        if kind == "weight":
            return flat.master
        if kind == "gradient":
            return self._reducer.accumulators[flat].total
        return self.per_parameter[kind].arrays[flat]

    def has_gradient(self, flat: Flat) -> bool:
        return self._reducer.accumulators[flat].has_total

    def used_positions(self, flat: Flat) -> list[int]:
        """Of the parameters that have had a gradient on this rank since the last step."""
        return sorted(self._reducer.accumulators[flat].used)

    @property
    def gradient_scale(self) -> float:
        """The gradient's array holds the mean over the ranks, times this."""
        return self._reducer.total_scale

    def gathered(self, things: Iterable[Any], writer: int | None = None) -> AbstractContextManager[None]:
        """With a `writer`, that rank's values count, whoever else wrote."""
        return self._weight_sync.gathered(self.table.sharded_among(things, "engine.gathered()"), writer)

    def lent(self) -> AbstractContextManager[None]:
        """Inside, the caller supplies the weights (lending.py). Nothing is unsharded, and no shard can be flushed."""
        return self._weight_sync.lent()

    def full_state_dict(
        self, *, rank0_only: bool, rounded: bool = False, exclude_frozen: bool = False
    ) -> dict[str, Any]:
        """`rounded` gives the compute weights in place of the master weights."""
        self.flush_weights("engine.full_state_dict()")
        self.share_buffers()
        module, keeps = self.table.module, self.rank == 0 or not rank0_only
        left_out: set[Tensor] = {each for each in module.parameters() if exclude_frozen and not each.requires_grad}
        left_out |= {part for weight in left_out for part in self.table.packed.get(weight, ())}
        values: dict[Tensor, Tensor] = {}
        for flat in self.table.flats:
            if left_out.issuperset(flat.parameters):
                continue
            array = flat.weights if rounded else flat.master
            for position, full in flat.full_tensors(array, range(len(flat.parameters))):
                if keeps:
                    values[flat.parameters[position]] = full.to("cpu", copy=True)
        if not keeps:
            return {}
        state = module.state_dict(keep_vars=True)
        for name, value in list(state.items()):
            if isinstance(value, Tensor) and value in left_out:
                del state[name]
            elif is_wrapper(value) and value in self.table.packed:
                state[name] = with_parts(value, (values[part] for part in self.table.packed[value]))
            elif isinstance(value, Tensor):
                state[name] = values[value] if value in values else value.detach().to("cpu", copy=True)
        return state

    # Writing

    @contextmanager
    def writing_weights(self, written: list[Flat] | None = None) -> Iterator[None]:
        """Inside, each rank may write its shard of any master weights. Afterwards all ranks compute with them.

        With a list, only the flats that are in it at the end have been written.
        """
        flats = self.table.flats if written is None else written
        with self._weight_sync.writing(parameter for flat in flats for parameter in flat.parameters):
            yield
        for unit in self.table.units:
            written_here = [flat for flat in unit.flats if flat in flats]
            for flat in written_here:
                if flat.master.rounded:  # else the master weights are the compute weights, which follow
                    flat.master.complete_replicas(f"sharing what was loaded for {flat.names[0]}")
            for wait in unit.share_weights(written_here):
                wait()
        self._weight_sync.refresh_retained()

    def set_weight(self, flat: Flat, position: int, values: Tensor) -> None:
        with self._weight_sync.writing([flat.parameters[position]]):
            flat.set_weight(position, values)

    def gradient_to_write(self, flat: Flat, positions: Collection[int] = ()) -> ShardedArray:
        """It is zero if there was none. These parameters then count as having a gradient."""
        return self._reducer.accumulators[flat].open_for_edit(positions)

    @contextmanager
    def replacing_gradients(self) -> Iterator[None]:
        """The gradients so far are dropped, and those that are written inside take their place."""
        self._reducer.clear()
        self._reducer.history.reset()
        yield
        self._reducer.show_placeholders()
        for unit in self.table.units:
            if any(accumulator.has_total for accumulator in unit.accumulators.values()):
                self._reducer.history.note_reduction(unit)

    def add_per_parameter(self, kind: str, dtype: torch.dtype | None, fill: float | None) -> PerParameterState:
        """It has no values until it is reset or loaded."""
        flats, tier = self.table.trainable_flats, self._policy.state_tier
        arrays = {flat: flat.new_shard(dtype or flat.master.dtype, tier) for flat in flats}
        self.per_parameter[kind] = PerParameterState(arrays, fill)
        return self.per_parameter[kind]

    def close(self) -> None:
        self.per_parameter.clear()
