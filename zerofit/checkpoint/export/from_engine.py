"""Exports a running model, one unit at a time."""

from collections import deque
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import torch
from torch import Tensor

from zerofit.checkpoint.export.batches import Batch, batches_of
from zerofit.checkpoint.export.contents import Source
from zerofit.checkpoint.export.recipes import Read
from zerofit.checkpoint.export.writer import Export
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.state.inventory import Describe, Inventory, portable
from zerofit.comm.ordering.control import Control
from zerofit.zero.state.sharded_state import ShardedState

CALL = "engine.export()"
NOT_EXPORTED = checkpoint_error("Nothing was exported.")


def export_model(
    state: ShardedState, directory: Path, dtype: torch.dtype | None, exclude_frozen: bool, *, describe: Describe
) -> None:
    """Call it on every rank. Rank 0 writes."""
    control = state.control
    state.flush_weights(CALL)
    state.share_buffers()
    export, batches = None, []
    with control.raising_on_all_ranks(CALL, NOT_EXPORTED):
        inventory = Inventory(state)
        items = {item.key: item for item in inventory.items.values()}
        if state.rank == 0:
            specs = {key: item.spec for key, item in items.items()}
            extra = {portable(name): value for name, value in inventory.extra.items()}
            source = Source(
                inventory.entries(), specs, extra, describe(state.table.module, inventory), inventory.packed_names()
            )
            export = Export(directory, source, dtype, exclude_frozen)
            batches = batches_of(([items[key] for key in keys] for keys in export.needs), state.table)
    sharded = control.all_gather(CALL, [[item.key for item in b.items if item.sharded] for b in batches])[0]
    if not export:
        batches = [Batch(items=dict.fromkeys(items[key] for key in keys)) for keys in sharded]
    write_while_gathering(control, export, _readers(inventory, batches))


def write_while_gathering(control: Control, export: Export | None, readers: Iterator[Read]) -> None:
    """Call it on every rank. Only the one that writes has an `export`."""
    with control.raising_on_all_ranks(CALL, NOT_EXPORTED):
        try:
            if export:
                export.write(readers)
        finally:
            deque(readers, maxlen=0)  # the other ranks go on gathering, whatever happened here


def _readers(inventory: Inventory, batches: list[Batch]) -> Iterator[Read]:
    """A collective. One for each output."""
    gathered: dict[str, Tensor] = {}

    def read(key: str, start: int, stop: int) -> Tensor:
        gathered[key] = gathered[key].reshape(-1)  # kept, since that copies a buffer with other strides
        return gathered[key][start:stop]

    for batch in batches:
        gathered.clear()
        gathered.update((item.key, full) for item, full in inventory.full_tensors(list(batch.items)))
        yield from repeat(read, batch.outputs)
