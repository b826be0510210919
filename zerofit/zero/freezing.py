"""Freezes parameters in mid-run, and frees what only training needs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from zerofit.errors import ZerofitError
from zerofit.zero.model import ShardedModel

_CALL = "engine.freeze_and_free()"


class _Request(NamedTuple):
    names: list[str]
    has_gradients: bool


def freeze(model: ShardedModel, things: Iterable[Any]) -> None:
    """Call it on every rank."""
    table = model.table
    parameters = table.sharded_among(things, _CALL)
    has_gradients = any(model.state.used_positions(flat) for flat in table.trainable_flats)
    requests = model.control.all_gather(_CALL, _Request([table.refs[p].name for p in parameters], has_gradients))
    if any(request.has_gradients for request in requests.values()):
        raise ZerofitError(f"{_CALL} would drop gradients that wait for a step. Call it after step().")
    if len(requests) > 1:
        raise ZerofitError(f"Ranks {list(requests)} passed different parameters to freeze_and_free(). Pass the same.")
    for parameter in parameters:
        parameter.requires_grad_(False)
    model.world.sequencer.forget_traces()  # or their reductions would be replayed, with zeros
    if model.updater:
        frozen = set(parameters)
        model.updater.state.forget(frozen)
        for flat in table.trainable_flats:
            if frozen.issuperset(flat.parameters):
                model.updater.free(flat)
