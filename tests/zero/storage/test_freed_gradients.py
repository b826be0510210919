"""On a GPU, a step without accumulation leaves the gradients' memory to the next pass's activations."""

import pytest
import torch

from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.tiers import play_a_gpu
from tests.support.transports import LATE
from zerofit.engine.engine import insides_of


def gradients_of(engine):
    return next(row for row in engine.memory_report().rows if row.kind == "gradients")


@every_stage
@pytest.mark.parametrize("accumulation", [1, 2])
def test_they_are_kept_between_steps_only_where_they_accumulate(two, stage, accumulation):
    case = Case(optimizer=adamw, accumulation=accumulation, clip=0.1)

    def run(rank):
        play_a_gpu()
        engine, seen = start_case(case, stage, rank, LATE), []
        engine.module.head.register_forward_hook(lambda *_: seen.append(gradients_of(engine).measured))
        return train_engine(engine, case), seen, gradients_of(engine).planned

    for weights, seen, planned in two.run(run):
        assert_same_weights(weights, train_plain(case, 2))
        assert seen[::accumulation] == ([0, 0, 0] if accumulation == 1 else [0, planned, planned])


@every_stage
def test_the_plan_knows_how_many_come_after_the_head(two, stage):
    def run(rank):
        play_a_gpu()
        engine, seen = start_case(Case(), stage, rank, LATE), []
        engine.module.blocks[-1].down.register_full_backward_pre_hook(
            lambda *_: seen.append(gradients_of(engine).measured)
        )
        engine.backward(squares(engine, Turn(0, 0, rank)))
        return gradients_of(engine).measured - seen[0], insides_of(engine).model.plan.freed_gradient_bytes()

    assert all(came == planned > 0 for came, planned in two.run(run))


@every_stage
def test_a_gradient_that_is_first_read_in_inference_mode_can_still_be_added_to(one, stage):
    def loss(model, turn):
        first = squares(model, turn)
        yield first
        with torch.inference_mode():
            getattr(model, "module", model).head.weight.grad.sum().item()
        yield squares(model, turn)

    def run(rank):
        play_a_gpu()
        return train_engine(start_case(Case(loss=loss), stage, rank, LATE), Case(loss=loss))

    assert_same_weights(one.run(run)[0], train_plain(Case(loss=loss), 1))
