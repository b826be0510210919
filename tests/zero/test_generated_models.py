"""Random models and policies against plain PyTorch."""

import os
import random
from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.models import WIDTH
from tests.support.parity import Case, adamw, assert_matches, sgd
from tests.support.transports import TRANSPORTS

HOW = ["call", "call", "twice", "some ranks", "some steps", "shuffled", "checkpoint", "reentrant", "no_grad"]
leaves = st.tuples(st.sampled_from(["plain", "plain", "frozen", "tied", "reused", "read by the parent"]))
trees = st.recursive(
    leaves,
    lambda inner: st.tuples(st.sampled_from(HOW), st.booleans(), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=12,
)


class Leaf(nn.Linear):
    def forward(self, x, turn):
        return x + super().forward(x).tanh()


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
    leaf = Leaf(WIDTH, WIDTH).requires_grad_(tree[0] != "frozen")
    if tree[0] == "tied" and made:
        leaf.weight = made[0].weight
    made.append(leaf)
    return leaf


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
)
def test_generated_model_matches_plain_pytorch(
    ranks_of, blocks, how, size, stage, transport, prefetch, accumulation, optimizer
):
    def loss(model, turn):
        return model(turn.floats(3, WIDTH).requires_grad_(), turn).sin().mean()

    config = {"zero_optimization": {"prefetch_units": prefetch}}
    case = Case(
        lambda: build((how, True, blocks), []), loss, optimizer, accumulation=accumulation, clip=0.5, config=config
    )
    assert_matches(ranks_of(size), case, stage, transport)
