"""Ranks that take different paths, fail, or were given different things."""

import os
import signal
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zerofit
from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import Raised
from tests.support.transports import TRANSPORTS


def by_path(path, **options):
    """`path(turn)` lists the blocks that run."""

    def run(stack, x, turn):
        for index in path(turn):
            x = stack.blocks[index](x)
        return x

    return Case(
        partial(Stack, run), lambda m, turn: m(turn.floats(4, WIDTH), turn).square().mean(), **{"steps": 4, **options}
    )


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 5), nn.ModuleList(Block() for _ in range(5))

    def forward(self, x):
        weight, expert = self.router(x).mean(0).softmax(0).max(0)
        return weight * self.experts[expert](x)


def head_called_outside(model, turn):
    x = model.blocks[0](turn.floats(4, WIDTH))
    return sum(model.head(x + call).square().mean() for call in range(1 + 2 * (turn.rank == 1)))


def one_output_ignored(model, turn):
    outputs = [block(turn.floats(4, WIDTH)) for block in model.blocks]
    return sum(output.square().mean() for at, output in enumerate(outputs) if at != (turn.rank + turn.step) % 4)


CASES = {
    "one rank skips a block": by_path(lambda turn: [0, 2, 3] if turn.rank == 1 else range(4)),
    "one rank skips every block": by_path(lambda turn: [] if turn.rank == 0 else range(4)),
    "skipping starts in a later step": by_path(lambda turn: [0, 3] if turn.rank == turn.step - 2 else range(4)),
    "a block joins in a later step": by_path(
        lambda turn: range(4) if turn.rank == turn.step - 2 else [0, 3], optimizer=adamw
    ),
    "one rank calls a block three times": by_path(lambda turn: [0, 1, *[3] * (1 + 2 * (turn.rank == 2))]),
    "opposite orders": by_path(lambda turn: range(4)[:: -1 if turn.rank else 1], accumulation=2),
    "each rank another block, by step": by_path(lambda turn: [(turn.rank + turn.step) % 4], optimizer=adamw, clip=0.25),
    "experts inside a block": Case(partial(Stack, block=Mixture, depth=3), optimizer=adamw, steps=5),
    "head called once or three times, from outside": Case(loss=head_called_outside),
    "same forward, different losses": Case(lambda: Stack(lambda m, x: x), one_output_ignored, accumulation=2),
    "different numbers of backwards": Case(loss=lambda m, turn: [squares(m, turn) for _ in range(turn.rank)]),
}


@every_stage
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_matches_plain_pytorch(three, transport, stage, name):
    assert_matches(three, CASES[name], stage, transport)


@every_stage
def test_sums_do_not_depend_on_timing_or_on_what_was_learned(three, transport, stage):
    case = by_path(lambda turn: [at for at in range(4) if (at + turn.rank * turn.step) % 3], accumulation=2)

    def disturbed(rank):
        def loss(engine, turn):
            engine._model().world.sequencer.forget_traces()
            time.sleep(0.01 * ((rank + turn.step) % 3))
            return case.loss(engine, turn)

        return train_engine(start_case(case, stage, rank, transport), case.but(loss=loss))

    assert_same_bits(three.run(disturbed)[0], train_sharded(three, case, stage, transport))


class Generator(Stack):
    @torch.no_grad()
    def generate(self, x, tokens):
        for _ in range(tokens):
            x = x + self(x).sum() * self.first.bias
        return x


@every_stage
def test_generation_that_ends_early_on_one_rank_completes(three, transport, stage):
    case = Case(Generator)

    def run(rank):
        engine, x = start_case(case, stage, rank, transport), Turn(0, 0, rank).floats(1, WIDTH)
        for tokens in ([2, 5, 0], [4, 1, 3]):
            assert torch.equal(engine.module.generate(x, tokens[rank]), case.build().generate(x, tokens[rank]))
            dist.barrier()  # the user's own collective, which the early ranks must not reach too soon

    three.run(run)


def failing(fail, where):
    def run(stack, x, turn):
        for index, block in enumerate(stack.blocks):
            x = block(x)
            if (turn.rank, turn.step, index) == (1, 2, 1):
                fail() if where == "forward" else x.register_hook(lambda _: fail())
        return x

    return by_path(None).but(model=partial(Stack, run))


def bad_sample():
    raise ValueError("a bad sample")


@every_stage
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_error_on_one_rank_stops_all_and_names_the_rank_and_the_cause(three, transport, stage, where):
    case = failing(bad_sample, where)
    results = three.attempt(lambda rank: train_engine(start_case(case, stage, rank, transport), case))
    assert [raised.type for raised in results] == ["RankError", "ValueError", "RankError"]
    for raised in results[::2]:
        assert "Rank 1 " in raised.message and "ValueError: a bad sample" in raised.message


@every_stage
@pytest.mark.parametrize("transport", TRANSPORTS)
def test_killed_rank_is_named(three, transport, stage):
    case = failing(lambda: os.kill(os.getpid(), signal.SIGKILL), "backward")
    results = three.attempt(lambda rank: train_engine(start_case(case, stage, rank, transport), case))
    assert [raised.type for raised in results] == ["RankError", "Died", "RankError"]
    assert all("Rank 1 is gone" in raised.message for raised in results[::2])


@pytest.mark.parametrize("stage", [2, 3])
def test_all_ranks_can_catch_an_error_in_backward_and_go_on(three, transport, stage):
    case = failing(bad_sample, "backward")
    good = by_path(lambda turn: range(4))

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        train_engine(engine, case, range(2))
        with pytest.raises(ValueError if rank == 1 else zerofit.RankError):
            train_engine(engine, case, [2])
        engine.zero_grad()
        engine.module.run = good.build().run
        return train_engine(engine, good, [2, 3])

    for weights in three.run(run):
        assert_same_weights(weights, train_plain(good, 3))


@pytest.mark.slow
def test_rank_that_stays_away_gets_the_deadlines_error_which_names_the_unit(three):
    def run(rank):
        engine = start_case(Case(), 3, rank, "pairwise")
        engine._model().world.link.timeout /= 60  # only now, since start-up may be slow
        if rank != 1:
            squares(engine, Turn(0, 0, rank))
        time.sleep(6)

    for raised in three.attempt(run)[::2]:
        assert "gathering the weights of the root unit" in raised.message
        assert "Rank 1 did not take part within 1 s" in raised.message


@every_stage
def test_call_that_only_one_rank_makes_is_an_error_on_all(two, transport, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        if rank == 0:
            engine.full_state_dict()
        train_engine(engine, Case())

    message = "Rank 0 is in engine.full_state_dict() while rank 1 is in engine.step()"
    assert all(message in raised.message for raised in two.attempt(run))


@pytest.mark.parametrize(
    ("odd_one", "difference"),
    [
        (
            Case(partial(Stack, depth=3)),
            "rank 0 has blocks.3.norm.weight (trainable torch.float32 (7,), in group 0), and rank 2 has head.weight",
        ),
        (
            Case(partial(Stack, block=partial(Block, hidden=20))),
            "(19, 7), in group 0), and rank 2 has blocks.0.up.weight",
        ),
        (Case(clip=2.0), "config key gradient_clipping: rank 0 has 0.0, and rank 2 has 2.0"),
        (Case(optimizer=adamw), "the optimizer: rank 0 has SGD, and rank 2 has AdamW"),
    ],
)
def test_different_models_or_configs_are_named_at_start_up(three, odd_one, difference):
    for raised in three.attempt(lambda rank: start_case(odd_one if rank == 2 else Case(), 3, rank, "pairwise")):
        assert isinstance(raised, Raised) and difference in raised.message
