"""Exports a running model, one unit at a time."""

from collections import deque
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import torch
from torch import Tensor

from zerofit.checkpoint.export.writer import Export, Source
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.state.inventory import Describe, Inventory, Item, portable
from zerofit.zero.state.sharded_state import ShardedState

_CALL = "engine.export()"


def export_model(
    state: ShardedState, describe: Describe, directory: Path, dtype: torch.dtype | None, exclude_frozen: bool
) -> None:
    """Call it on every rank. Rank 0 writes."""
    control, not_exported = state.control, checkpoint_error("Nothing was exported.")
    state.flush_weights(_CALL)
    export = None
    with control.raising_on_all_ranks(_CALL, not_exported):
        inventory = Inventory(state)
        if state.rank == 0:
            specs = {item.key: item.spec for item in inventory.items.values()}
            extra = {portable(name): value for name, value in inventory.extra.items()}
            source = Source(inventory.entries(), specs, extra, describe(state.table.module, inventory))
            export = Export(directory, source, dtype, exclude_frozen)
    items = {item.key: item for item in inventory.items.values()}
    order = [items[key] for key in control.all_gather(_CALL, export.keys if export else [])[0]]
    tensors = _gathered_in_order(state, inventory, order)
    with control.raising_on_all_ranks(_CALL, not_exported):
        try:
            if export:
                export.write(tensors)
        finally:
            deque(tensors, maxlen=0)  # the other ranks go on gathering, whatever happened here


def _gathered_in_order(state: ShardedState, inventory: Inventory, order: list[Item]) -> Iterator[list[Tensor]]:
    """A collective. Neighbours in one unit are gathered together."""
    refs = state.table.refs
    runs = (list(run) for _, run in groupby((i for i in order if i.sharded), lambda item: refs[item.tensor].unit))
    gathered: dict[Item, Tensor] = {}
    left = 0
    for item in order:
        if not item.sharded:
            yield [item.tensor]
            continue
        if not left:
            gathered.clear()
            gathered.update(inventory.full_tensors(run := next(runs)))
            left = len(run)
        left -= 1
        yield [gathered[item]]
