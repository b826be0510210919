"""This rank's share of the optimizer's state."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.device import CPU
from zerofit.low_precision import wrappers
from zerofit.optim.kinds import MOMENTS, Reach, Reaches
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.plan.owners import assign_owners
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store, Stored, Tiers
from zerofit.zero.table import ParameterTable, ParamRef


class Holding(NamedTuple):
    """A parameter of which this rank has optimizer state, or would after a step."""

    optimizer: Optimizer
    ref: ParamRef
    in_fragments: bool
    """Whether the state is cut as the master weights are. Otherwise this rank is the owner, and has all of it."""


def loaded(entry: Any) -> Any:
    return entry.load() if isinstance(entry, Stored) else entry


class OptimizerState:
    """Says which rank holds which of the optimizer's state, and owns the stores of what is not on the device.

    The state stays in the user's optimizer, under the model's own parameters. For an element-wise optimizer each entry
    covers this rank's fragment of the parameter. For any other, the parameter's *owner* has the full entry. An entry
    that lies in a store between steps is a `Stored`.
    """

    def __init__(self, optimizer: Optimizer, reaches: Reaches, table: ParameterTable, plan: Plan, tiers: Tiers) -> None:
        self.optimizer, self.reaches = optimizer, reaches
        self._table, self._policy, self._tiers = table, plan.policy, tiers
        self.device = CPU if plan.policy.update_tier == "host" else tiers.device.compute
        """Where the optimizer computes."""
        self._owners = assign_owners(plan, reaches)
        self.stores: dict[Flat, dict[str, Store]] = {flat: {} for flat in table.trainable_flats}
        """For a streamed update, one for each key of the element-wise state."""
        self.roundings = 0
        """How many streamed updates there have been. It seeds the stochastic rounding of the next."""
        self.changes = 0
        """How often it has been updated or replaced."""
        for part in reaches:  # Adagrad has state from the start, and a user may have loaded some
            existing = {
                p: part.state.pop(p) for flat in table.trainable_flats for p in flat.parameters if p in part.state
            }
            self.replace(part, existing)

    def parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def of(self, parameter: Tensor) -> dict[str, Any]:
        return next((part.state[parameter] for part in self.reaches if parameter in part.state), {})

    def owner_of(self, parameter: Tensor) -> int:
        return self._owners.get(parameter, 0)

    def has_owner(self, parameter: Tensor) -> bool:
        with_owners = (part for part, reach in self.reaches.items() if reach is not Reach.ELEMENT)
        return any(parameter in set(group["params"]) for part in with_owners for group in part.param_groups)

    def holdings(self) -> Iterator[Holding]:
        for part, reach in self.reaches.items():
            for parameter in (parameter for group in part.param_groups for parameter in group["params"]):
                ref = self._table.refs.get(parameter)
                if ref and ref.flat.plan.trainable and self._holds(ref, reach):
                    yield Holding(part, ref, in_fragments=reach is Reach.ELEMENT)

    def _holds(self, ref: ParamRef, reach: Reach) -> bool:
        if reach is Reach.ELEMENT:
            return ref.flat.layout.fragment(ref.position, ref.flat.local) is not None
        return not ref.flat.is_absent and self.owner_of(ref.parameter) == ref.flat.transport.link.rank

    def as_array(self, flat: Flat, key: str, positions: Collection[int]) -> ShardedArray:
        """Call it on every rank. A copy of these parameters' entries, which lie in fragments or in parts."""
        values = torch.zeros(flat.master.store.size, dtype=flat.master.dtype, device=self._tiers.device.compute)
        array, owners = flat.array(self._tiers.on_device(values)), {}
        for position in positions:
            if flat.splits[position] and self.has_owner(flat.parameters[position]):
                owners[position] = self.owner_of(flat.parameters[position])
            elif fragment := flat.layout.fragment(position, flat.local):
                values[fragment.in_span] = loaded(self.of(flat.parameters[position])[key])
        if owners and not flat.is_absent:
            mine = [at for at, owner in owners.items() if owner == flat.transport.link.rank]
            fulls = {at: loaded(self.of(flat.parameters[at])[key]) for at in mine}
            array.scatter(owners, fulls, f"sharing the optimizer's {key} of {flat.names[0]}")
        return array

    # Element-wise state

    def store_for(self, flat: Flat, key: str) -> Store:
        """For one key of all of a flat's parameters. Where the update is not streamed it is a new one, which lives as
        long as the entries that view it."""
        size, dtype = flat.master.store.size, flat.master.dtype
        if not self._policy.streams_update:
            return self._tiers.new(size, dtype, "device")
        if key not in self.stores[flat]:
            is_halved = self._policy.bf16_moments and key in MOMENTS and dtype is torch.float32
            stored_as = torch.bfloat16 if is_halved else dtype
            self.stores[flat][key] = self._tiers.new(size, stored_as, self._policy.state_tier)
        return self.stores[flat][key]

    def entry_in(self, store: Store, flat: Flat, position: int) -> Tensor | Stored:
        """What stands in the optimizer's state for a parameter's fragment of such a store."""
        fragment = flat.layout.fragment(position, flat.local)
        assert fragment
        span = fragment.in_span
        if self._policy.streams_update:
            return Stored(store, span, torch.Size([span.stop - span.start]))
        return store.load()[span].data  # with no `_base`, which would keep the store alive if this is moved

    # An owner's state

    def bring_in(self, state: dict[str, Any]) -> dict[str, Stored]:
        """Load what lies on disk. Gives where it lay."""
        homes = {key: value for key, value in state.items() if isinstance(value, Stored)}
        state.update({key: home.load(self._policy.update_tier) for key, home in homes.items()})
        return homes

    def put_away(self, state: dict[str, Any], homes: dict[str, Stored]) -> None:
        if self._policy.state_tier != "disk":
            return
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dim() and value.numel():
                home = homes.get(key)
                if not home or (home.shape, home.store.dtype) != (value.shape, value.dtype):
                    home = Stored(
                        self._tiers.new(value.numel(), value.dtype, "disk"), slice(0, value.numel()), value.shape
                    )
                home.store.write(0, value.reshape(-1)).wait()
                state[key] = home

    # Its beginning and its end

    def replace(self, optimizer: Optimizer, full_state: Mapping[Tensor, dict[str, Any]]) -> None:
        """This rank takes its share of the entries, and copies it."""
        reach = self.reaches[optimizer]
        self.changes += 1
        own_parameters = {id(parameter): parameter for parameter in self._table.refs}
        for parameter, ref in self._table.refs.items():
            if not ref.flat.plan.trainable:
                continue
            homes = {key: old for key, old in optimizer.state.pop(parameter, {}).items() if isinstance(old, Stored)}
            if not full_state.get(parameter) or not self._holds(ref, reach):
                continue
            state = dict(full_state[parameter])
            is_scalar = not ref.flat.shapes[ref.position]
            for key, value in state.items():
                if isinstance(value, Tensor) and (value.dim() or (is_scalar and key != "step")):
                    if value.is_meta:
                        value = torch.full(value.shape, optimizer.defaults.get("initial_accumulator_value", 0.0))
                    state[key] = self._share_of(value, ref, key, in_fragments=reach is Reach.ELEMENT)
                elif key == "step" and reach is Reach.ELEMENT and not isinstance(value, Tensor):
                    state[key] = torch.tensor(float(value), device="cpu")  # as older versions of torch saved it
                else:
                    # An object may refer to parameters, which must not be copied with it.
                    kept = {} if isinstance(value, Tensor | int | float) else dict(own_parameters)
                    state[key] = self.placed(optimizer, key, copy.deepcopy(value, kept))
            self.put_away(state, homes)
            optimizer.state[parameter] = state

    def placed(self, optimizer: Optimizer, key: str, value: Any) -> Any:
        """An entry that was loaded, with the tensors in it where the optimizer wants them."""
        options = optimizer.defaults
        if key == "step" and not options.get("capturable"):
            return value
        if options.get("preconditioners_on_host") and key.startswith(("left.", "right.")):
            return value
        return torch_internals.tree_map(self._to_device, value)

    def _to_device(self, leaf: Any) -> Any:
        if wrappers.is_wrapper(leaf) and leaf not in self._table:
            return wrappers.with_parts(leaf, map(self._to_device, torch_internals.plain_parts(leaf).values()))
        if isinstance(leaf, Tensor):
            return leaf if leaf in self._table else leaf.to(self.device)
        if isinstance(attributes := getattr(leaf, "__dict__", None), dict) and not callable(leaf):
            # One level deep, since an object from the script may refer to anything, itself included.
            attributes.update(torch_internals.tree_map_only(Tensor, self._to_device, attributes))
        return leaf

    def _share_of(self, value: Tensor, ref: ParamRef, key: str, *, in_fragments: bool) -> Tensor | Stored:
        _, flat, position = ref
        if wrappers.is_wrapper(value):
            parts = torch_internals.plain_parts(value).values()
            return wrappers.with_parts(value, (part.to(self.device, copy=True) for part in parts))
        if split := flat.splits[position]:
            value = split.take(value)
        if in_fragments and (fragment := flat.layout.fragment(position, flat.local)):
            value = value.reshape(-1)[fragment.in_parameter]
        if in_fragments and self._policy.streams_update:
            entry = self.entry_in(self.store_for(flat, key), flat, position)
            assert isinstance(entry, Stored)
            entry.save(value)
            return entry
        return value.to(self.device, flat.master.dtype if value.is_floating_point() else value.dtype, copy=True)

    def forget(self, parameters: Collection[Tensor]) -> None:
        for part in self.reaches:
            for parameter in parameters:
                part.state.pop(parameter, None)

    def close(self) -> None:
        self.stores.clear()
