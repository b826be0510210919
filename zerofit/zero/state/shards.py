"""Each rank's shards of the trainable weights, for methods that work on them in place."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.errors import ZerofitError
from zerofit.zero.state.sharded_state import BUILT_IN_KINDS, ShardedState
from zerofit.zero.storage.flat import Flat


class Shard(NamedTuple):
    """Consecutive elements of one parameter, in row-major order."""

    name: str
    start: int
    part: int
    """Under tensor or expert parallelism, `start` counts within this part of a parameter that is split."""
    is_original: bool
    """False where a lower rank has the same elements. A sum over the model must leave those out."""


@torch.no_grad()
def for_each_shard(
    state: ShardedState, function: Callable[..., Any], kinds: Sequence[str], writes: Collection[str]
) -> None:
    known = (*BUILT_IN_KINDS, *state.per_parameter)
    if unknown := [kind for kind in kinds if kind not in known]:
        raise ZerofitError(f"There is no kind {unknown[0]!r}. Use one of {', '.join(known)}.")
    if unread := set(writes) - set(kinds):
        raise ZerofitError(f"`writes` has {sorted(unread)}, which is not among the kinds {list(kinds)}. Add it there.")
    name, flats = f"engine.for_each_shard() for {', '.join(kinds)}", state.table.trainable_flats
    if "gradient" in kinds:
        state.flush_gradients(name, lambda: None)
        flats = [flat for flat in flats if state.has_gradient(flat)]
    else:
        state.flush_weights(name)
    with state.writing_weights() if "weight" in writes else nullcontext():
        for flat in flats:
            with ExitStack() as exits:
                shards = [_open_shard(state, flat, kind, exits, writes=kind in writes) for kind in kinds]
                part = state.mesh.index(flat.plan.split_axes)
                for position, in_parameter, span in flat.layout.fragments(flat.shard):
                    shard = Shard(flat.names[position], in_parameter.start, part, flat.is_original)
                    function(shard, *(values[span] for values in shards))


def _open_shard(state: ShardedState, flat: Flat, kind: str, exits: ExitStack, *, writes: bool) -> Tensor:
    array = state.gradient_to_write(flat) if writes and kind == "gradient" else state.array(flat, kind)
    values = exits.enter_context(array.editing()) if writes else array.load()
    return array.shard_of(values)
