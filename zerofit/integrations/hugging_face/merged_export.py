"""Exports the plain model that a running one amounts to: with its adapters merged, and its weights dequantised."""

from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import torch

from zerofit.checkpoint.export.batches import Batch, batches_of
from zerofit.checkpoint.export.contents import Source
from zerofit.checkpoint.export.from_engine import CALL, NOT_EXPORTED, write_while_gathering
from zerofit.checkpoint.export.recipes import Read
from zerofit.checkpoint.export.writer import Export
from zerofit.checkpoint.format.manifest import ModelEntry
from zerofit.errors import CheckpointError
from zerofit.integrations.hugging_face.export import describe_plain
from zerofit.integrations.hugging_face.plain_weights import Block, PlainWeights
from zerofit.zero.state.sharded_state import ShardedState


def export_merged(state: ShardedState, directory: Path, dtype: torch.dtype | None, exclude_frozen: bool) -> None:
    """Call it on every rank. Rank 0 merges and writes, a block at a time."""
    control = state.control
    state.flush_weights(f"{CALL} with merge_adapters")
    state.share_buffers()
    export, needs = None, []
    with control.raising_on_all_ranks(CALL, NOT_EXPORTED):
        if exclude_frozen:
            raise CheckpointError("merge_adapters needs the frozen weights. Leave exclude_frozen_parameters out.")
        plain = PlainWeights(state, CALL, dequantises=True)
        if state.rank == 0:
            entries = {name: ModelEntry(kind=weight.kind, tensor=name) for name, weight in plain.weights.items()}
            export = Export(
                directory, Source(entries, plain.specs, {}, describe_plain(plain.model, plain.recipes)), dtype, False
            )
            needs = export.needs
    batches = batches_of(map(plain.items_for, control.all_gather(CALL, needs)[0]), state.table)
    write_while_gathering(control, export, _readers(plain, batches))


def _readers(plain: PlainWeights, batches: list[Batch]) -> Iterator[Read]:
    """A collective. One for each output."""
    for batch in batches:
        with Block(plain, batch) as block:
            yield from repeat(block.read, batch.outputs)
