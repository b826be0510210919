"""Parameters that are sharded one by one, outside any engine: while a model is being built, and between two engines.

A loose parameter has its true shape and no values. Whatever uses it gets the values gathered, and they are sharded
again at the next *round*, a meeting in which all ranks serve each other. What rank 0 wrote meanwhile is kept.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.comm.world import World
from zerofit.device import allocate, dense, release_free_heap
from zerofit.errors import RankError
from zerofit.zero.guard import Guard, Loose, Released, name_of, placeholder_for

if TYPE_CHECKING:
    from zerofit.zero.model import ShardedModel

_ROUND = "gathering a weight that was sharded while the model was built"
_WORTH_RETURNING = 1 << 20


class _Share(NamedTuple):
    values: Tensor
    sizes: list[int]
    """Of every rank's."""


class _Wish(NamedTuple):
    waits_at: str | None
    wants: list[int]
    gives: list[int]
    has: list[int]
    """On rank 0, whose whole values may be newer than the shards."""


class LooseShards:
    def __init__(self, world: World) -> None:
        self._world, self._guard = world, Guard(self._read, Loose)
        self._parameters: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._numbers: Any = WeakIdKeyDictionary()
        self._shares: Any = WeakIdKeyDictionary()
        self._stand_ins: Any = WeakIdKeyDictionary()
        self._whole: dict[Tensor, None] = {}
        self._holds: dict[Tensor, int] = {}
        self._count = 0
        self.home = world.device
        """Where the shards lie."""

    @classmethod
    def of(cls, world: World) -> "LooseShards":
        world.loose = world.loose or cls(world)
        return world.loose

    @property
    def is_in_use(self) -> bool:
        return self._count > 0

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor in self._numbers

    def held_of(self, tensor: Tensor) -> Tensor:
        """What of it takes memory on this rank."""
        return self._shares[tensor].values if isinstance(tensor, Loose) and tensor in self._shares else tensor

    def give_own_values(self, parameters: Iterable[Tensor]) -> None:
        """`nn.Parameter(loose)` makes a stand-in, and not a parameter with values."""
        for stand_in in [parameter for parameter in parameters if parameter in self._stand_ins]:
            values = stand_in.data.clone()
            del self._stand_ins[stand_in]
            self._guard.take_off([stand_in])
            stand_in.data = values

    def can_take(self, parameter: Tensor) -> bool:
        dense = torch_internals.is_plain(parameter) and parameter.is_floating_point() and parameter.element_size() > 1
        return type(parameter) is nn.Parameter and dense and not parameter.is_meta and parameter not in self

    def add(self, parameter: Tensor, keep_whole: Iterable[Tensor] = ()) -> None:
        """A collective. It stays whole until the next round."""
        self.settle(f"making a parameter of shape {tuple(parameter.shape)}", keep_whole)
        self._number(parameter)
        self._whole[parameter] = None

    def _number(self, parameter: Tensor) -> None:
        self._count += 1
        self._parameters[self._count], self._numbers[parameter] = parameter, self._count

    def settle(self, place: str, keep_whole: Iterable[Tensor] = (), wanted: Sequence[Tensor] = ()) -> None:
        """Serve until all ranks are here."""
        kept = {*keep_whole, *wanted}
        while not all(places := self._round(place, wanted, kept)):
            pass
        if other := next((theirs for theirs in places if theirs != place), None):
            raise RankError(f"This rank is {place} while another is {other}. Build the same model on every rank.")

    @contextmanager
    def gathered(self, parameters: Iterable[Tensor], writer: int | None) -> Iterator[None]:
        """A collective. Afterwards the parameters have the values that `writer` left in them, or else rank 0."""
        ordered = sorted(set(parameters), key=self._numbers.__getitem__)
        place = f"gathering the parameters {[self._numbers[parameter] for parameter in ordered]}"
        self.settle(place, wanted=ordered)
        for parameter in ordered:
            self._holds[parameter] = self._holds.get(parameter, 0) + 1
        try:
            yield
            if writer:
                self.settle(f"done {place}")
                for parameter in ordered:
                    parameter.data = self._from(writer, parameter).to(parameter.device)
        finally:
            for parameter in ordered:
                self._holds[parameter] -= 1
            self._holds = {parameter: count for parameter, count in self._holds.items() if count}
        self._finish(place, ordered)

    def _finish(self, place: str, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if parameter not in self._holds and _is_viewed(parameter):
                parameter.data = parameter.data.clone()  # the view stays good, and no longer keeps it whole
        self.settle(f"done {place}")

    def hand_over(self, parameters: Iterable[Tensor]) -> None:
        """After `settle`, on all ranks: make those that are loose whole, and ordinary again."""
        for parameter in [parameter for parameter in parameters if parameter in self]:
            if parameter in self._shares:
                self._gather(parameter, keep=parameter not in self._whole)
            self._guard.take_off([parameter])
            del self._parameters[self._numbers.pop(parameter)]
            self._shares.pop(parameter, None)
            self._whole.pop(parameter, None)

    @contextmanager
    def inheriting(self, model: "ShardedModel") -> Iterator[None]:
        """Around closing a model whose weights are released. Each rank keeps what it has, so nothing is sent."""
        model.release_all()
        shares = {}
        for flat in model.flats:
            weights = flat.weights.load(flat.weights.tier if flat.weights.tier != "disk" else "host")
            for position, parameter in enumerate(flat.parameters):
                found = [flat.layout.fragment(position, flat.layout.shard(rank)) for rank in range(flat.layout.ranks)]
                spans = [fragment.in_span if fragment else slice(0, 0) for fragment in found]
                spans += [slice(0, 0)] * (self._world.size - len(spans))  # the first group has it all
                shares[parameter] = _Share(weights[spans[self._world.rank]], [each.stop - each.start for each in spans])
        try:
            yield
        finally:
            for parameter, share in shares.items():
                if isinstance(parameter, Released):
                    parameter.__class__ = type(parameter).__bases__[-1]
                self._number(parameter)
                self._shares[parameter] = share
                self._guard.put_on([parameter])

    def _round(self, place: str | None, wanted: Iterable[Tensor], kept: set[Tensor]) -> list[str | None]:
        """Gives where the ranks wait."""
        numbers, is_first = self._numbers, self._world.rank == 0
        leaving = [p for p in self._whole if p not in kept and p not in self._holds and not _is_viewed(p)]
        wants = [numbers[parameter] for parameter in wanted if parameter not in self._whole]
        gives, has = ([numbers[p] for p in each] if is_first else [] for each in (leaving, self._whole))
        replies = self._world.sequencer.meet(_ROUND, _Wish(place, wants, gives, has))
        wishes = [_Wish(*fields) for fields in replies.values()]
        all_wants = {number for wish in wishes for number in wish.wants}
        for number in sorted({*wishes[0].gives, *(all_wants & set(wishes[0].has))}):
            self._scatter(self._parameter(number))
        for parameter in leaving:
            del self._whole[parameter]
            parameter.data = placeholder_for(parameter)
            self._guard.put_on([parameter])
        if sum(parameter.nbytes for parameter in leaving) > _WORTH_RETURNING:
            release_free_heap()
        for number in sorted(all_wants):
            self._gather(self._parameter(number), keep=number in wants)
        return [wish.waits_at for wish in wishes]

    def _parameter(self, number: int) -> Tensor:
        if (parameter := self._parameters.get(number)) is None:
            raise RankError("Another rank uses a sharded parameter that this one has dropped. Keep it on all ranks.")
        return parameter

    def _from(self, source: int, parameter: Tensor) -> Tensor:
        values = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._world.device)
        if self._world.rank == source:
            values.copy_(parameter.detach())
        self._world.transport.broadcast(values, source, _ROUND)
        return values

    def _scatter(self, parameter: Tensor) -> None:
        world, count = self._world, parameter.numel()
        sizes = [count // world.size + (rank < count % world.size) for rank in range(world.size)]
        nothing = torch.empty(0, dtype=parameter.dtype, device=world.device)
        parts = (
            [nothing] * world.size if world.rank else dense(parameter.detach().to(world.device)).view(-1).split(sizes)
        )
        mine, *_ = world.transport.all_to_all(parts, [sizes[world.rank]] + [0] * (world.size - 1), _ROUND)
        self._shares[parameter] = _Share(allocate(len(mine), mine.dtype, self.home).copy_(mine), sizes)

    def _gather(self, parameter: Tensor, *, keep: bool) -> None:
        mine, sizes = self._shares[parameter]
        with torch.inference_mode(False):
            parts = self._world.transport.all_to_all([mine.to(self._world.device)] * len(sizes), sizes, _ROUND)
            if keep:
                self._guard.take_off([parameter])
                whole = torch.cat(list(parts)).view(parameter.shape)
                parameter.data = whole.to(parameter.device, parameter.dtype)
                self._whole[parameter] = None

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name_of(function) == "detach":  # a state_dict() is often taken for its names and shapes alone
            self._stand_ins[stand_in := self._guard.stand_in_for(args[0])] = self._stand_ins.get(args[0], args[0])
            return stand_in
        tensors = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        used = {owner for tensor in tensors if (owner := self._stand_ins.get(tensor, tensor)) in self}
        if any(parameter not in self._whole for parameter in used):
            self._round(None, used, used)

        def real(leaf: Any) -> Any:
            return self._stand_ins[leaf].detach() if isinstance(leaf, Loose) and leaf in self._stand_ins else leaf

        args, kwargs = torch_internals.tree_map(real, (args, kwargs))
        return function(*args, **kwargs)


def _is_viewed(parameter: Tensor) -> bool:
    """Or saved for a backward pass, which keeps the parameter itself."""
    return torch_internals.storage_users(parameter) > _ALONE or torch_internals.is_held_by_torch(parameter)


_ALONE = torch_internals.storage_users(torch.empty(1, device="cpu"))
