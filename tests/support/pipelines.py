"""Cases for a pipeline."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support.language_models import case_of
from tests.support.models import Stack
from tests.support.parity import Case

SCHEDULES = ["1f1b", "interleaved", "zero_bubble"]
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


def staged(case, stages=2, schedule="1f1b", config=None, **section):
    """With one micro-batch more than stages, so that the last round of the interleaved schedule is not full."""
    config = case.config | (config or {}) | {"pipeline": {"stages": stages, "schedule": schedule, **section}}
    return case.but(config=config, accumulation=max(case.accumulation, stages + 1), clip=case.clip or 0.5)


def unstaged(case):
    return case.but(config=case.config | {"pipeline": {"stages": 1}})


def running(run, depth=4, **options):
    """A stack whose loop is `run(stack, x)`."""
    return Case(functools.partial(Stack, run, depth, **options))


class VisionTransformer(nn.Module):
    """Its members are not declared in the order of their use."""

    def __init__(self, depth=8, width=12):
        super().__init__()
        self.head, self.norm = nn.Linear(width, 5), nn.LayerNorm(width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 20, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.patches = nn.Conv2d(3, width, 4, 4)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, width)), nn.Parameter(torch.randn(1, 5, width))

    def forward(self, images):
        return self.head(self.norm(self.features(images)[:, 0]))

    def features(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        for block in self.blocks:
            x = block(x)
        return x


def _classify(model, turn):
    return F.cross_entropy(model(turn.floats(3, 3, 8, 8)), turn.tokens(5, 3))


def model_case(kind, depth=8, **options):
    if kind == "vit":
        return Case(functools.partial(VisionTransformer, depth), _classify, steps=2)
    return case_of(kind, **{"n_layer" if kind == "gpt2" else "num_hidden_layers": depth}, **options)
