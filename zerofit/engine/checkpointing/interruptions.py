"""Decides what a save can hold after an error or Ctrl-C, which leaves each rank somewhere else in a step."""

import sys
from enum import Enum, auto
from typing import NamedTuple

from zerofit.checkpoint.saving import CALL
from zerofit.comm.ordering.sequencer import was_interrupted
from zerofit.engine.progress import Progress
from zerofit.errors import CheckpointError, RankError
from zerofit.zero.state.sharded_state import ShardedState


class _Standing(NamedTuple):
    is_half_updated: bool
    was_cut_short: bool
    micro_steps: int
    awaits_step: bool
    is_handling_error: bool
    script_keeps_place: bool
    has_begun_micro_batch: bool


class Rewind(Enum):
    """How far a save goes back."""

    NOTHING = auto()
    MICRO_BATCH = auto()
    """It has not reached its backward pass, so it has only drawn random numbers."""
    STEP = auto()


def agree_on_rewind(state: ShardedState, progress: Progress, *, script_keeps_place: bool) -> Rewind:
    """A rendezvous."""
    handled = sys.exc_info()[1]
    is_handling_error = handled is not None
    mine = _Standing(
        state.is_half_updated,
        state.was_cut_short,
        progress.micro_steps,
        progress.awaits_step,
        is_handling_error,
        script_keeps_place,
        # Ctrl-C can land in the drawing of a batch. An exit or a StopIteration there is the script's own pause.
        progress.has_run_forward or isinstance(handled, KeyboardInterrupt),
    )
    try:
        standings = state.control.all_gather(CALL, mine)
    except RankError as error:
        if not (is_handling_error or was_interrupted(error)):
            raise
        # The others were still in the step. They have raised now, and so come to their own save.
        standings = state.control.all_gather(CALL, mine)
    for rank, standing in standings.items():
        if standing.is_half_updated:
            raise CheckpointError(
                f"Nothing was saved: on rank {rank} an error interrupted an update or a load, so only a part of the "
                "weights is new. Go on from the last checkpoint, or take them as they are with engine.export()."
            )
    ranks = standings.values()
    if any(each.was_cut_short for each in ranks) or len({(each.micro_steps, each.awaits_step) for each in ranks}) > 1:
        return Rewind.STEP
    if not any(each.is_handling_error for each in ranks):
        return Rewind.NOTHING
    # After an error a script goes on from `global_steps`, unless it has noted the micro-batch that it had got to.
    if mine.awaits_step or (mine.micro_steps and not any(each.script_keeps_place for each in ranks)):
        return Rewind.STEP
    return Rewind.MICRO_BATCH if any(each.has_begun_micro_batch for each in ranks) else Rewind.NOTHING
