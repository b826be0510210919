"""Parameters that are sharded outside any engine: those made under `zero.Init`, and those between two engines."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.comm.ordering.control import Control
from zerofit.comm.transports.base import Transport
from zerofit.device import CPU, Tier, allocate, dense, open_device, release_free_heap
from zerofit.errors import RankError
from zerofit.low_precision import packed
from zerofit.low_precision.wrappers import is_wrapper
from zerofit.zero.guard import Guard, ShardedByInit, name_of, nan_like, nan_of, take_part_guard_off
from zerofit.zero.plan.layout import Layout
from zerofit.zero.plan.split import Split
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import MemoryStore, Tiers

_ACTIVITY = "gathering a weight that was sharded while the model was built"
_WORTH_RETURNING = 1 << 20


class _Home(NamedTuple):
    """Where a parameter's shards lie: in an array of its own, or in one that an engine has left behind."""

    array: ShardedArray
    position: int
    join: Callable[[], Tensor] | None = None
    """Gives the full values, where the array has only this rank's experts. A collective."""


class _Needs(NamedTuple):
    """One rank's, in a round. Parameters go by their numbers."""

    waits_at: str | None
    wants: list[int]
    reshards: list[int]
    """With `has`, only from rank 0, whose full values may be newer than the shards."""
    has: list[int]


class InitShards:
    """Such a parameter has its true shape and wears a guard, and its values lie in a `ShardedArray`. Whatever reads it
    gets it unsharded, and it is resharded in a later *round*, a rendezvous in which all ranks serve each other.

    There are no units or passes yet, so nothing is prefetched or reduced. What always holds: rank 0's writes count,
    and all ranks number the parameters alike. It keeps no parameter alive that is not unsharded.
    """

    def __init__(self, control: Control, transport: Transport, device: torch.device) -> None:
        self._control, self._transport, self._device = control, transport, device
        self._rank = transport.link.rank
        self._guard = Guard(ShardedByInit)
        self._guard.set_reader(self._read)
        self._counter = itertools.count(1)
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbers: Any = WeakIdKeyDictionary()
        self._homes: Any = WeakIdKeyDictionary()
        self._unsharded: dict[Tensor, None] = {}
        self._holds: Counter[Tensor] = Counter()
        self.is_in_use = False
        self.offloads = False
        """Whether new shards lie on the host."""

    @functools.cached_property
    def _tiers(self) -> Tiers:
        return Tiers(open_device(self._device), None, pinned=False)

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._numbers

    def held_of(self, tensor: Tensor) -> Tensor:
        """What of it takes memory on this rank."""
        if not isinstance(tensor, ShardedByInit) or tensor not in self._homes:
            return tensor
        array, position, _ = self._homes[tensor]
        fragment = array.layout.fragment(position, array.shard)
        values: Tensor = array.store.memory[fragment.in_span if fragment else slice(0)]
        return values

    # Coming and going

    def can_take(self, parameter: Tensor) -> bool:
        is_dense = (
            torch_internals.is_plain(parameter) and parameter.is_floating_point() and parameter.element_size() > 1
        )
        return type(parameter) is nn.Parameter and is_dense and not parameter.is_meta and parameter not in self

    def add(self, parameter: Tensor, keep_unsharded: Iterable[Tensor] = ()) -> None:
        """Call it on every rank. The new parameter stays unsharded until the next round."""
        self.rendezvous(f"making a parameter of shape {tuple(parameter.shape)}", keep_unsharded)
        self._give_number(parameter, next(self._counter))
        self._unsharded[parameter] = None

    def add_alike(self, parameter: Tensor) -> None:
        """Call it on every rank, with a parameter whose values all have. It is sharded at once, and nothing is sent.

        It may be a packed weight. One of any other special kind is left as it is.
        """
        parts = list(packed.parts_of(parameter).values()) or [parameter] * self.can_take(parameter)
        for part in parts:
            self._give_number(part, next(self._counter))
            layout, tier = Layout.of_one(part.numel(), self._transport.link.size), self._tier
            store = self._tiers.new(layout.shard_size, part.dtype, tier)
            own = part.detach().reshape(-1)[layout.shard(self._rank)]
            store.load(tier)[: len(own)] = own
            self._homes[part] = _Home(ShardedArray(layout, self._transport, store), 0)
            part.data = nan_of(part.dtype, self._device).expand(part.shape)
        if parts:
            packed.follow_parts(parameter, self._device)
            self._guard.put_on([*parts, parameter])
        if sum(part.nbytes for part in parts) > _WORTH_RETURNING:
            release_free_heap()

    @property
    def _tier(self) -> Tier:
        return "host" if self.offloads and self._device != CPU else "device"

    @contextmanager
    def inheriting(self, flats: Iterable[Flat], packed_weights: Iterable[Tensor], engine: int) -> Iterator[None]:
        """Around closing a model whose units are resharded. Each rank keeps what it has, so nothing is sent."""
        homes: dict[Tensor, _Home] = {}
        splits: dict[Tensor, Split] = {}
        for flat in flats:
            tier: Tier = "device" if flat.weights.store.tier == "device" else "host"
            array = flat.array(MemoryStore(self._tiers, flat.weights.store.load(tier), tier))
            for position, (parameter, split) in enumerate(zip(flat.parameters, flat.splits, strict=True)):
                join = functools.partial(flat.full_tensor, array, position, _ACTIVITY) if split else None
                homes[parameter] = _Home(array, position, join)
            splits |= flat.plan.splits
        try:
            yield
        finally:
            for parameter, split in splits.items():
                take_part_guard_off(parameter)
                parameter.data = nan_of(parameter.dtype, parameter.device).expand(split.shape)
            # Not from the counter, since another rank may make new parameters before it closes this model.
            for number, (parameter, home) in enumerate(homes.items(), -(engine << 32)):
                self._give_number(parameter, number)
                self._homes[parameter] = home
                self._guard.take_over(parameter)
            for weight in packed_weights:
                self._guard.take_over(weight)

    def hand_over(self, parameters: Iterable[Tensor]) -> None:
        """After a `rendezvous`, on all ranks: unshard those that are here, and make them ordinary again."""
        for parameter in parameters:
            if parameter in self._homes:
                self._unshard(parameter, keep=parameter not in self._unsharded)
            self._forget(parameter)

    def hand_over_later(self, parameters: Iterable[Tensor]) -> dict[Tensor, Callable[[Tensor], None]]:
        """The same, but each that is in shards gets no values. Its function gathers them into a tensor, once."""
        fillers: dict[Tensor, Callable[[Tensor], None]] = {}
        for parameter in parameters:
            if parameter in self._homes:
                newer = parameter.detach() if parameter in self._unsharded else None
                fillers[parameter] = functools.partial(_fill, [self._homes[parameter]], newer)
            self._forget(parameter)
        return fillers

    def _forget(self, parameter: Tensor) -> None:
        self._guard.take_off([parameter])
        if parameter in self:
            del self._parameters[self._numbers.pop(parameter)]
            self._homes.pop(parameter, None)
            self._unsharded.pop(parameter, None)
            self._holds.pop(parameter, None)

    def among(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        """Those that are here, with the parts of a packed weight in its place."""
        return [part for each in parameters for part in packed.parts_or_itself(each) if part in self]

    def give_own_values(self, parameters: Iterable[Tensor]) -> None:
        """`nn.Parameter(sharded)` makes a stand-in, and not a parameter with values."""
        for stand_in in [parameter for parameter in parameters if self._guard.is_stand_in(parameter)]:
            values = stand_in.data.clone()
            self._guard.release_stand_in(stand_in)
            stand_in.data = values

    def _give_number(self, parameter: Tensor, number: int) -> None:
        self.is_in_use = True
        self._parameters[number], self._numbers[parameter] = parameter, number

    # Reading and writing

    def keep_unsharded(self, parameters: Iterable[Tensor]) -> None:
        """Until an engine takes them. It is one round, in which the other ranks serve or want the same."""
        wanted = self.among(parameters)
        self._round(None, wanted, set(wanted))
        self._holds += Counter(wanted)

    @contextmanager
    def gathered(self, parameters: Iterable[Tensor], writer: int | None) -> Iterator[None]:
        """Call it on every rank. Afterwards the parameters have the values that `writer` left in them, or rank 0."""
        ordered = sorted(set(parameters), key=self._numbers.__getitem__)
        name = f"gathering the parameters {[self._numbers[parameter] for parameter in ordered]}"
        self.rendezvous(name, wanted=ordered)
        self._holds += Counter(ordered)
        try:
            yield
            if writer:
                self.rendezvous(f"done {name}")
                for parameter in ordered:
                    parameter.data = self._values_of_rank(writer, parameter).to(parameter.device)
        finally:
            self._holds -= Counter(ordered)
        for parameter in ordered:
            if parameter not in self._holds and _is_viewed(parameter):
                # The view stays good, and no longer keeps the parameter unsharded.
                parameter.data = parameter.data.clone()
        self.rendezvous(f"done {name}")

    def _values_of_rank(self, source: int, parameter: Tensor) -> Tensor:
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._device)
        if self._rank == source:
            values.copy_(parameter.detach())
        self._transport.broadcast(values, source, _ACTIVITY)
        return values

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        guard = self._guard
        if name_of(function) == "detach":
            return guard.stand_in_for(args[0])
        leaves = torch_internals.tree_leaves((args, kwargs))
        tensors = [guard.parameter_behind(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        used = set(self.among(tensors))
        if any(parameter not in self._unsharded for parameter in used):
            self._round(None, used, used)

        def real(leaf: Any) -> Any:
            return guard.parameter_behind(leaf).detach() if guard.is_stand_in(leaf) else leaf

        wrappers = [tensor for tensor in tensors if is_wrapper(tensor) and guard.is_on(tensor)]
        guard.take_off(wrappers)  # only for the call, since their parts come and go
        try:
            args, kwargs = torch_internals.tree_map(real, (args, kwargs))
            return function(*args, **kwargs)
        finally:
            guard.put_on(wrappers)

    # Rounds

    def rendezvous(self, name: str, keep_unsharded: Iterable[Tensor] = (), wanted: Sequence[Tensor] = ()) -> None:
        """Serve until all ranks are here. Until then some may be reading parameters that this one does not."""
        kept = {*keep_unsharded, *wanted}
        while not all(names := self._round(name, wanted, kept)):
            pass
        if other := next((theirs for theirs in names if theirs != name), None):
            raise RankError(f"This rank is {name} while another is {other}. Build the same model on every rank.")

    def _round(self, name: str | None, wanted: Iterable[Tensor], kept: set[Tensor]) -> list[str | None]:
        """Gives where the ranks wait."""
        leaving = [p for p in self._unsharded if p not in kept and p not in self._holds and not _is_viewed(p)]
        mine = _Needs(
            waits_at=name,
            wants=[self._numbers[parameter] for parameter in wanted if parameter not in self._unsharded],
            reshards=[self._numbers[parameter] for parameter in leaving if self._rank == 0],
            has=[self._numbers[parameter] for parameter in self._unsharded if self._rank == 0],
        )
        everyones = self._control.all_gather(_ACTIVITY, mine)
        all_wants = {number for needs in everyones.values() for number in needs.wants}
        # Rank 0's values go into the shards before it drops them, and before another rank reads the shards.
        for number in sorted({*everyones[0].reshards, *all_wants.intersection(everyones[0].has)}):
            self._scatter(self._parameter(number))
        for parameter in leaving:
            del self._unsharded[parameter]
            parameter.data = nan_like(parameter)
            self._guard.put_on([parameter])
        if sum(parameter.nbytes for parameter in leaving) > _WORTH_RETURNING:
            release_free_heap()
        for number in sorted(all_wants):
            self._unshard(self._parameter(number), keep=number in mine.wants)
        return [needs.waits_at for needs in everyones.values()]

    def _parameter(self, number: int) -> Tensor:
        if (parameter := self._parameters.get(number)) is None:
            raise RankError("Another rank uses a sharded parameter that this one has dropped. Keep it on all ranks.")
        return parameter

    def _scatter(self, parameter: Tensor) -> None:
        layout = Layout.of_one(parameter.numel(), self._transport.link.size)
        shard = allocate(layout.shard_size, parameter.dtype, self._device)
        array = ShardedArray(layout, self._transport, self._tiers.on_device(shard))
        array.scatter({0: 0}, {0: dense(parameter.detach())} if self._rank == 0 else {}, _ACTIVITY)
        if self._tier == "host":
            array = ShardedArray(layout, self._transport, MemoryStore(self._tiers, array.store.load("host"), "host"))
        self._homes[parameter] = _Home(array, 0)

    def _unshard(self, parameter: Tensor, *, keep: bool) -> None:
        array, position, join = self._homes[parameter]
        with torch.inference_mode(False):
            full = join() if join else array.all_gather_one(position, _ACTIVITY)
            if keep:
                self._guard.take_off([parameter])
                # A copy, since the backend may refer to what it received for a while yet, and would seem to view it.
                was_received = not array.is_replicated
                parameter.data = full.view(parameter.shape).to(parameter.device, parameter.dtype, copy=was_received)
                self._unsharded[parameter] = None


def _fill(homes: list[_Home], newer: Tensor | None, target: Tensor) -> None:
    """The list is emptied, which frees the shard."""
    array, position, join = homes.pop()
    if join:
        target.copy_(join())
    else:
        array.all_gather_into(target.view(-1), position, _ACTIVITY)
    if newer is not None:
        target.copy_(newer)


def _is_viewed(parameter: Tensor) -> bool:
    """Or saved for a backward pass, which keeps the parameter itself."""
    return torch_internals.shares_storage(parameter) or torch_internals.holders_of(parameter) > 1
