"""Random models, policies, hooks and interruptions against plain PyTorch."""

import os
import random
import signal
import tempfile
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.engine.checkpointing.test_interruptions import ctrl_c, fail, handling
from tests.support.models import WIDTH
from tests.support.parity import (
    adamw,
    assert_same_bits,
    assert_same_weights,
    sgd,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE
from tests.support.transports import TRANSPORTS
from tests.zero.test_user_hooks import hooked, mask, normalise_rows
from zerofit import RankError

HOW = ["call", "call", "twice", "some ranks", "some steps", "shuffled", "checkpoint", "reentrant", "no_grad"]
VIEWS = {
    "early view": lambda weight: weight.detach().t(),
    "early data": lambda weight: weight.data[2],
    "early slice": lambda weight: weight[1:2],
}
leaves = st.tuples(
    st.sampled_from(["plain", "plain", "frozen", "tied", "reused", "read by the parent", "masked", *VIEWS])
)
trees = st.recursive(
    leaves,
    lambda inner: st.tuples(st.sampled_from(HOW), st.booleans(), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=12,
)


class Leaf(nn.Linear):
    view = None

    def forward(self, x, turn):
        shift = 0 if self.view is None else (x @ self.view.expand(WIDTH, WIDTH)) / 4
        return x + (super().forward(x) + shift).tanh()


class Node(nn.Module):
    def __init__(self, how, listed, children, made):
        super().__init__()
        self.how, self.kinds, self.salt = how, [child[0] for child in children], len(made)
        self.scale = nn.Parameter(1 + torch.rand(WIDTH) / 10)
        self.parts = (nn.ModuleList if listed else lambda parts: nn.Sequential(*parts))(
            [build(c, made) for c in children]
        )

    def forward(self, x, turn):
        dice = random.Random(f"{self.salt} {turn.step} {self.how == 'some steps' or turn}")
        parts = list(zip(self.kinds, self.parts, strict=True)) * (1 + (self.how == "twice"))
        if self.how == "shuffled":
            dice.shuffle(parts)
        for kind, part in parts:
            run = (lambda x, turn, p=part: x + F.linear(x, p.weight).tanh()) if kind == "read by the parent" else part
            if self.how in ("checkpoint", "reentrant"):
                x = checkpoint(partial(run, turn=turn), x, use_reentrant=self.how == "reentrant")
            elif self.how == "no_grad":
                x = x + torch.no_grad()(run)(x, turn).tanh()
            elif not self.how.startswith("some") or dice.random() < 0.6:
                x = run(x, turn)
        return x * self.scale


def build(tree, made):
    if len(tree) > 1:
        return Node(*tree, made)
    if tree[0] == "reused" and made:
        return made[len(made) // 2]
    leaf = Leaf(WIDTH, WIDTH).to(DEVICE).requires_grad_(tree[0] != "frozen")
    if tree[0] == "tied" and made:
        leaf.weight = made[0].weight
    if tree[0] == "masked":
        leaf.weight.register_post_accumulate_grad_hook(mask)
    if tree[0] in VIEWS:  # of the leaf before it, which may lie in another block
        leaf.view = VIEWS[tree[0]]((made or [leaf])[-1].weight)
    made.append(leaf)
    return leaf


def centralise(parameters):
    for each in (each for each in parameters if each.grad is not None):
        each.grad -= each.grad.mean(-1, keepdim=True)


@st.composite
def interruptions(draw):
    """In one micro-batch, each rank is hit in forward, in backward or not at all."""
    places = draw(st.lists(st.sampled_from(["forward", "backward", None]), min_size=3, max_size=3))
    places[draw(st.integers(0, 1))] = draw(st.sampled_from(["forward", "backward"]))
    return draw(st.sampled_from([fail, ctrl_c])), draw(st.integers(0, 2)), draw(st.integers(0, 1)), places


def train_with_a_resume(case, stage, rank, transport, interruption, folder):
    action, step, micro, places = interruption

    def loss(model, turn):
        place = places[rank] if (turn.step, turn.micro) == (step, micro % case.accumulation) else None
        x = turn.floats(3, WIDTH).requires_grad_()
        if place == "backward":
            x.register_hook(action)
        with model.module.register_forward_hook(lambda *_: action() if place == "forward" else None):
            return model(x, turn).sin().mean()

    handling(signal.SIGINT, signal.default_int_handler)
    engine = start_case(case, stage, rank, transport)
    try:
        train_engine(engine, case.but(loss=loss))
    except (ValueError, KeyboardInterrupt, RankError):
        engine.save_checkpoint(folder)
    assert engine.global_steps == step
    engine.destroy()
    (engine := start_case(case, stage, rank, transport)).load_checkpoint(folder)
    return train_engine(engine, case, range(step, case.steps))


@settings(max_examples=int(os.environ["GENERATED_MODELS"]), suppress_health_check=list(HealthCheck))
@given(
    blocks=st.lists(trees, min_size=2, max_size=5),
    how=st.sampled_from(HOW),
    size=st.sampled_from([3, 2]),
    stage=st.sampled_from([3, 3, 2, 1, 0]),
    transport=st.sampled_from(TRANSPORTS),
    prefetch=st.integers(0, 3),
    accumulation=st.integers(1, 2),
    optimizer=st.sampled_from([sgd, adamw]),
    before_update=st.sampled_from([None, centralise]),
    after_update=st.sampled_from([None, normalise_rows]),
    interruption=st.none() | interruptions(),
)
def test_generated_model_matches_plain_pytorch(
    ranks_of,
    blocks,
    how,
    size,
    stage,
    transport,
    prefetch,
    accumulation,
    optimizer,
    before_update,
    after_update,
    interruption,
):
    def loss(model, turn):
        return model(turn.floats(3, WIDTH).requires_grad_(), turn).sin().mean()

    config = {"zero_optimization": {"prefetch_units": prefetch}}
    options = {"loss": loss, "accumulation": accumulation, "clip": 0.5, "config": config}
    case = hooked(before_update, after_update, optimizer, model=lambda: build((how, True, blocks), []), **options)

    def train(rank):
        if interruption:
            return train_with_a_resume(case, stage, rank, transport, interruption, folder)
        return train_engine(start_case(case, stage, rank, transport), case)

    with tempfile.TemporaryDirectory() as folder:
        first, *others = ranks_of(size).run(train)
    assert_same_bits(others, [first] * len(others))
    assert_same_weights(first, train_plain(case, size))
