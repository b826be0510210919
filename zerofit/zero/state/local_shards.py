"""Each rank's shards of the trainable weights, for methods that work on them in place, and arrays that accompany
the weights, such as an average or a mask. A companion is sharded as the master weights are, and lies in their tier."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.stores import Store

if TYPE_CHECKING:
    from zerofit.zero.model import ShardedModel

BUILT_IN = ("weight", "gradient")
_CALL = "engine.for_each_shard()"


class Shard(NamedTuple):
    """Consecutive elements of one parameter, in row-major order."""

    name: str
    start: int
    part: int
    """Under tensor parallelism, `start` counts within this part of a parameter that is split."""
    is_original: bool
    """False where a lower rank has the same elements. A sum over the model must leave those out."""


@dataclass
class Companion:
    stores: dict[Flat, Store]
    fill: float | None
    """What it starts from. None is the weights."""

    @classmethod
    def of(cls, model: "ShardedModel", dtype: torch.dtype | None, fill: float | None) -> "Companion":
        tier, flats = model.policy.state_tier, model.gradients.accumulators
        stores = {flat: model.tiers.new(flat.layout.shard_size, dtype or flat.master.dtype, tier) for flat in flats}
        return cls(stores, fill)

    def reset(self) -> None:
        for flat, store in self.stores.items():
            with store.editing() as values:
                values.copy_(_shard_in(flat, flat.load_master())) if self.fill is None else values.fill_(self.fill)


def _shard_in(flat: Flat, owned: Tensor) -> Tensor:
    return owned if flat.owned == flat.shard else owned[flat.shard]


@contextmanager
def _opened(model: "ShardedModel", flat: Flat, kind: str, *, writes: bool) -> Iterator[Tensor]:
    if kind == "weight":
        yield _shard_in(flat, master := flat.load_master())
        if writes:
            flat.save_master(master)
        return
    accumulator = model.gradients.accumulators[flat]
    store = accumulator.total if kind == "gradient" else model.companions[kind].stores[flat]
    yield (values := store.load())
    if writes:
        store.write(0, values).wait()
    if writes and kind == "gradient":
        accumulator.known_squares = None


@torch.no_grad()
def for_each_shard(
    model: "ShardedModel", function: Callable[..., Any], kinds: Sequence[str], writes: Collection[str]
) -> None:
    if unknown := [kind for kind in kinds if kind not in (*BUILT_IN, *model.companions)]:
        raise ZerofitError(f"There is no kind {unknown[0]!r}. Use one of {', '.join((*BUILT_IN, *model.companions))}.")
    if unread := set(writes) - set(kinds):
        raise ZerofitError(f"`writes` has {sorted(unread)}, which is not among the kinds {list(kinds)}. Add it there.")
    (model.settle_gradients if "gradient" in kinds else model.meet_and_keep_writes)(f"{_CALL} for {', '.join(kinds)}")
    model.fence()
    with model.reporting_errors():
        for flat, accumulator in model.gradients.accumulators.items():
            if "gradient" in kinds and not accumulator.has_total:
                continue
            with ExitStack() as exits:
                arrays = [exits.enter_context(_opened(model, flat, kind, writes=kind in writes)) for kind in kinds]
                for position, inside, span in flat.layout.fragments(flat.shard):
                    part = model.mesh.place.tensor * bool(flat.plan.splits)
                    function(
                        Shard(flat.names[position], inside.start, part, flat.is_original),
                        *(array[span] for array in arrays),
                    )
    if "weight" in writes:
        model.share_loaded([])
