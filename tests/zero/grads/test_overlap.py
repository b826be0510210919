"""Gradients travel beside backward: at stage 0, and between the groups of hybrid sharding."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.models import Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_weights,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task
from tests.support.transports import LATE
from tests.zero import test_diverging_ranks
from tests.zero.params import test_autograd
from zerofit import RankError
from zerofit.comm.transports.base import Transport

pytestmark = pytest.mark.filterwarnings("ignore")
IN_PAIRS = {"zero_optimization": {"shard_size": 2}}


def events_of_a_step(case, stage, rank):
    """Each collective as its method's name and its size, and where blocks' backward and engine.step() begin."""
    train_engine(engine := start_case(case, stage, rank, LATE), case)
    events = []
    for name in ("all_gather", "reduce_scatter", "start_all_reduce"):

        def noted(transport, full, *rest, name=name, real=getattr(Transport, name)):  # noqa: B008
            events.append((name, full.numel()))
            return real(transport, full, *rest)

        after_task(mock.patch.object(Transport, name, noted))
    for block in engine.module.blocks:
        block.down.weight.register_hook(lambda _: events.append(("block", 0)))
    for micro in range(case.accumulation):
        engine.backward(squares(engine, Turn(0, micro, rank)))
        events.append(("step", 0))
        engine.step()
    return events, sum(flat.layout.size for flat in engine._model().table.flats)


def test_stage_0_all_reduces_each_value_once_and_inside_the_last_backward(two):
    events, size = two.run(lambda rank: events_of_a_step(Case(accumulation=2), 0, rank))[0]
    last_pass = ["block", "start_all_reduce"] * 4 + ["start_all_reduce", "step"]
    assert [name for name, _ in events] == ["block"] * 4 + ["step"] + last_pass
    assert sum(count for _, count in events) == size


@pytest.mark.parametrize("stage", [1, 3])
def test_groups_average_inside_the_last_backward(four, stage):
    events, size = four.run(lambda rank: events_of_a_step(Case(accumulation=2, config=IN_PAIRS), stage, rank))[3]
    names = [name for name, _ in events if name in ("block", "step", "start_all_reduce")]
    assert names[:5] == ["block"] * 4 + ["step"] and names[-1] == "step"
    assert names[5:11] == ["block", "block", "start_all_reduce", "block", "start_all_reduce", "block"]
    assert sum(count for name, count in events if name == "start_all_reduce") == size // 2


def late_gradient(stack, x):
    """Backward comes to the last block's weight once more, when that block is on its way between the groups."""
    x = checkpoint(lambda x: x * stack.blocks[3].norm.weight, x, use_reentrant=True)
    for block in stack.blocks:
        x = block(x)
    return x


def late_on_one_rank(stack, x, turn):
    return (
        late_gradient(stack, x)
        if turn.rank == 3
        else stack.blocks[3](stack.blocks[2](stack.blocks[1](stack.blocks[0](x))))
    )


CASES = {
    "a late gradient": Case(lambda: Stack(late_gradient), accumulation=2),
    "a late gradient on one rank": Case(
        lambda: Stack(late_on_one_rank), lambda model, turn: model(turn.floats(4, 7), turn).square().mean()
    ),
    "a group that skips backward": Case(
        loss=lambda model, turn: [squares(model, turn)][: turn.rank < 2 or not turn.step]
    ),
    **{name: test_diverging_ranks.CASES[name] for name in ("each rank another block, by step", "opposite orders")},
    **{
        name: test_autograd.CASES[name]
        for name in (
            "two forwards, two backwards",
            "discarded forward",
            "block used twice under checkpointing, reentrant=True",
        )
    },
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_unusual_passes_match_under_hybrid_sharding(four, stage, name):
    assert_matches(four, CASES[name].but(config=IN_PAIRS), stage, LATE)


@pytest.mark.parametrize("name", CASES)
def test_unusual_passes_match_at_stage_0(four, name):
    assert_matches(four, CASES[name], 0, LATE)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("failing_block", [0, 2])
def test_all_groups_can_catch_an_error_in_that_backward_and_go_on(four, stage, failing_block):
    case = Case(config=IN_PAIRS)

    def fail(_gradient):
        raise ValueError("on purpose")

    def run(rank):
        train_engine(engine := start_case(case, stage, rank, LATE), case, [0, 1])
        weight = engine.module.blocks[failing_block].up.weight
        with (
            weight.register_hook(fail if rank == 2 else torch.clone),
            pytest.raises(ValueError if rank == 2 else RankError),
        ):
            engine.backward(squares(engine, Turn(7, 0, rank)))
        engine.zero_grad()
        return train_engine(engine, case, [2])

    assert_same_weights(four.run(run)[0], train_plain(case, 4))
