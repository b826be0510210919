"""Exports a running model, one flat at a time."""

from collections.abc import Iterator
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
    wanted = set(control.all_gather(_CALL, list(export.targets) if export else [])[0])
    with control.raising_on_all_ranks(_CALL, not_exported):
        _write(export, inventory.full_tensors([item for item in inventory.items.values() if item.key in wanted]))


def _write(export: Export | None, tensors: Iterator[tuple[Item, Tensor]]) -> None:
    try:
        if export:
            for item, values in tensors:
                export.write(item.key, 0, values)
            export.finish()
    finally:
        for _ in tensors:  # the other ranks go on gathering, whatever happened here
            pass
        if export:
            export.close()
