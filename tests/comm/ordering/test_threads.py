"""Blocks that run on several threads, and engines that are called from two."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from tests.support.models import WIDTH, Stack
from tests.support.parity import Case, Turn, assert_matches, every_stage, squares, start_case, train_engine
from tests.support.transports import TRANSPORTS
from zerofit import ZerofitError


def at_once(stack, x, turn, towers):
    """All towers are inside their first block before any goes on. Which starts first differs by rank."""
    together = threading.Barrier(len(towers))

    def tower(blocks):
        hidden = x
        for index in blocks:
            hidden = stack.blocks[index](hidden) * stack.first.bias
        return hidden

    def wait_once(*_):
        if not getattr(seen, "waited", False):
            seen.waited = True
            together.wait(30)

    seen = threading.local()
    hooks = [block.norm.register_forward_hook(wait_once) for block in stack.blocks]
    with ThreadPoolExecutor(len(towers)) as pool:
        outputs = list(pool.map(tower, towers[:: -1 if (turn.rank + turn.step) % 2 else 1]))
    for hook in hooks:
        hook.remove()
    return sum(outputs)


def blocks_without_the_model(model, turn):
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda block: block(turn.floats(4, WIDTH)).square().mean(), model.blocks))


def towers(*blocks):
    run = partial(at_once, towers=blocks)
    return Case(partial(Stack, run), lambda model, turn: model(turn.floats(4, WIDTH), turn).square().mean())


CASES = {
    "two towers": towers([0, 1], [2, 3]),
    "towers that share blocks": towers([0, 1, 2], [0, 2], [3, 1]),
    "blocks without the model": Case(loss=blocks_without_the_model),
}


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(several, transport, stage, name):
    assert_matches(several, CASES[name], stage, transport)


@pytest.mark.parametrize(
    ("running", "call", "message"),
    [
        ("forward", lambda engine: engine.full_state_dict(), r"full_state_dict\(\) was called .* a forward pass"),
        ("backward", lambda engine: engine.step(), r"step\(\) was called while another thread is in engine.backward"),
        ("update", lambda engine: squares(engine, Turn(0, 0, 0)), r"was run while another thread is in engine.step"),
    ],
)
def test_second_thread_is_refused_and_the_first_goes_on(two, running, call, message):
    def run(rank):
        def on_another_thread(*_):
            with ThreadPoolExecutor(1) as pool:
                errors.append(pool.submit(call, engine).exception())

        engine, errors = start_case(Case(), 3, rank, TRANSPORTS[0]), []
        block = engine.module.blocks[1]
        hooks = {"forward": block.register_forward_hook, "backward": block.register_full_backward_hook}
        hooks.get(running, engine.add_step_observer)(on_another_thread)
        assert all(torch.isfinite(value).all() for value in train_engine(engine, Case(steps=1)).values())
        with pytest.raises(ZerofitError, match=message):
            raise errors[0]

    two.run(run)
