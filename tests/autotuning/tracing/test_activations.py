"""One traced pass must predict other sizes and other amounts of recomputation. The oracle is torch's profiler."""

import contextlib
import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from tests.support.models import Block, Stack
from zerofit.autotuning.activations import Load
from zerofit.autotuning.tracing.memory import MemoryTracer
from zerofit.engine.blocks.recomputation import Recomputation, RecomputationOptions


def build():
    def run(stack, x):
        for block in stack.blocks:
            x = block(x)
        return x

    model = Stack(run, depth=6, block=lambda: Block(128, 1024), width=128)
    for parameter in model.parameters():  # as the engine does
        parameter.register_post_accumulate_grad_hook(lambda parameter: setattr(parameter, "grad", None))
    return model


def one_pass(model, size, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        loss = model(torch.ones(size, 32, 7)).square().mean()
    loss.backward()


@contextlib.contextmanager
def recomputing(model, count):
    wrappers = [Recomputation(block, RecomputationOptions(), chosen=True) for block in model.blocks[:count]]
    one_pass(model, 1)  # the first copies a block's weights, to see which it writes
    yield
    for wrapper in wrappers:
        wrapper.remove()


def profiled_peak(model, size, recomputed):
    with recomputing(model, recomputed), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        one_pass(model, size)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def traced(model, size, recomputed, autocast=False):
    unit_of = dict.fromkeys(model.parameters(), 0)
    unit_of |= {p: index for index, block in enumerate(model.blocks, 1) for p in block.parameters()}
    trace = MemoryTracer(list(model.blocks), unit_of, torch.device("cpu"))
    with recomputing(model, recomputed):
        trace.begin()
        one_pass(model, size, autocast)
        trace.end()
    return trace.timeline(size, recomputed).summary(range(7))


@pytest.mark.parametrize(("size", "recomputed"), [(1, 6), (2, 3), (4, 0)])
def test_peak_is_predicted_for_passes_that_were_not_traced(size, recomputed):
    model = build()
    activations = traced(model, size, recomputed)
    for other in itertools.product((1, 16), (0, 2, 6)):
        assert activations.peak(Load(other[0]), other[1], sharded=False) == pytest.approx(
            profiled_peak(model, *other), rel=0.05
        )


def test_autocasts_copies_of_the_weights_do_not_grow_with_the_batch():
    activations = traced(build(), 1, 0, autocast=True)
    copies = 6 * 2 * 128 * 1024 * 2
    one, two = (activations.peak(Load(size), 0, sharded=False) for size in (64, 128))
    assert 2 * one - two == pytest.approx(copies, rel=0.2)


def test_sharded_gradients_wait_for_the_end_of_their_block():
    activations, matrix = traced(build(), 1, 6), 128 * 1024 * 4
    assert activations.peak(Load(0), 6, sharded=False) == pytest.approx(matrix, rel=0.02)
    assert activations.peak(Load(0), 6, sharded=True) == pytest.approx(2 * matrix, rel=0.02)
