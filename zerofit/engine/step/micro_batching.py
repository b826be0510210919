"""Automatic micro-batching: when any rank runs out of memory, all redo the batch in smaller pieces."""

import gc
import logging
import math
from collections.abc import Callable
from typing import TypeVar

from zerofit.checkpoint.state import random_state
from zerofit.engine.blocks.buffers import Snapshot
from zerofit.errors import ZerofitError, is_out_of_memory, summarize
from zerofit.zero.model import ShardedModel

T = TypeVar("T")

_log = logging.getLogger("zerofit")


class MicroBatching:
    def __init__(self, size: int) -> None:
        self.size, self.smallest = size, 1

    def run(self, model: ShardedModel, passes: Callable[[int], T]) -> T:
        """`passes(size)` runs forward and backward over the whole batch. It leaves no trace unless it fits."""
        world = model.world
        randomness, buffers = random_state.capture(world.device, world.rank), Snapshot(model.table.module)
        while True:
            try:
                result = passes(self.size)
                # Without this, a rank that is done could start the update while another gives up on the batch.
                model.control.barrier("engine.train_batch()")
                return result
            except Exception as error:
                if world.link.failure or not is_out_of_memory(error):
                    raise
                model.control.report_failure(error)
                if self.size <= self.smallest:
                    raise ZerofitError(
                        f"A micro-batch of {self.size} does not fit. Turn on activation_checkpointing or tiling, or "
                        f"use a higher stage or offload. {summarize(error)}"
                    ) from error
            gc.collect()  # the error's traceback held the activations
            world.link.clear_error()
            model.reducer.clear()
            random_state.restore(randomness, world.device, world.rank)
            buffers.restore()
            self.size = math.ceil(self.size / 2)
            if world.rank == 0:
                _log.warning("zerofit: out of memory. Redoing the batch in micro-batches of %d.", self.size)
