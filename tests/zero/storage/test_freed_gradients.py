"""On a GPU, a step without accumulation leaves the gradients' memory to the next pass's activations."""

import itertools

import pytest
import torch
from torch import nn

from tests.support.models import Block, Stack
from tests.support.parity import (
    Case,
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
from zerofit.autotuning.activations import Load
from zerofit.autotuning.tracing.memory import MemoryTracer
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


def pyramid():
    """As in a vision model, the first blocks have most of the activations, and the last most of the weights."""
    widths = [8, 8, 8, 8, 32, 128, 128, 128]
    layers = (nn.Conv1d(a, b, b // a, b // a) for a, b in itertools.pairwise(widths))
    return nn.Sequential(*(nn.Sequential(layer, nn.Tanh()) for layer in layers))


MODELS = {
    "even": (lambda: Stack(depth=8, block=lambda: Block(64, 256), width=64), (256, 7)),
    "pyramid": (pyramid, (8, 8, 256)),
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", MODELS)
def test_the_tuners_peak_is_that_of_the_activations_and_the_gradients_that_are_there(one, name, stage):
    model, shape = MODELS[name]

    def run(rank):
        play_a_gpu()
        engine, held = start_case(Case(model), stage, rank, LATE), []
        sharded = insides_of(engine).model

        class Tracer(MemoryTracer):
            def _note(self, *arguments):
                super()._note(*arguments)
                held.append(self.live_bytes + gradients_of(engine).measured)

        unit_of = {parameter: ref.unit.index for parameter, ref in sharded.table.refs.items()}
        (tracer := Tracer([unit.module for unit in sharded.table.units[1:]], unit_of, engine.device)).begin()
        engine.backward(engine(torch.ones(shape)).sum())
        tracer.end()
        freed = sharded.plan.freed_gradient_bytes()
        return max(held), freed + tracer.timeline(1, 0).summary([0]).peak(Load(1), 0, sharded=False, freed=freed), freed

    ((measured, predicted, gradients),) = one.run(run)
    assert measured <= predicted <= measured + gradients / 4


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
