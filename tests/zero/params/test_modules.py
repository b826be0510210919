"""The layers and utilities of torch.nn that treat their parameters in some unusual way."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from tests.support.models import WIDTH, Block, Stack, Weights
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    every_stage,
    squares,
    start_case,
    train_engine,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(nn.Module):
    def __init__(self, make, call):
        super().__init__()
        self.layer, self.call = make(), call

    def forward(self, x):
        return x + self.call(self.layer, x)


def layers(make, call=lambda layer, x: layer(x), **options):
    return Case(partial(Stack, block=partial(Calling, make, call), depth=3), **options)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def recurrent(layer, x):
    layer.flatten_parameters()
    return layer(x)[0][:, :WIDTH]


def looked_up(layer, x):
    rows = (x.detach().abs()[:, :2] * 40).long() % 11
    return layer(rows) if isinstance(layer, nn.EmbeddingBag) else layer(rows).sum(1)


def tokens_only(table):
    model = lambda: nn.Sequential(table(), Block(), Block())  # noqa: E731
    return Case(model, lambda m, turn: m(turn.tokens(30, 5)).square().mean(), accumulation=2)


class Tagged(nn.Parameter):
    pass


def tagged():
    layer = linear()
    layer.weight = Tagged(layer.weight.data)
    return layer


def quantised():
    layer = linear()
    layer.codes = nn.Parameter(torch.randint(-3, 3, (WIDTH, WIDTH), dtype=torch.int8), requires_grad=False)
    layer.scales = Tagged(torch.rand(WIDTH), requires_grad=False)
    return layer


def transposed():
    layer = linear()
    layer.weight = nn.Parameter(layer.weight.data.T)
    return layer


def transformer():
    return nn.Transformer(8, 2, 2, 2, 12, dropout=0, batch_first=True)


SHAPES = {"empty": (0, 3), "scalar": (), "tiny": (2,), "long": (101,)}


def awkward_shapes(model, turn):
    return model(**{name: turn.floats(1, *shape, salt=name)[0] for name, shape in SHAPES.items()})


CASES = {
    "LSTM": layers(lambda: nn.LSTM(WIDTH, 9, 2, bidirectional=True, proj_size=5), recurrent),
    "GRU": layers(lambda: nn.GRU(WIDTH, WIDTH), recurrent),
    "RNNCell unrolled": layers(lambda: nn.RNNCell(WIDTH, WIDTH), lambda cell, x: cell(x, cell(x, cell(x)))),
    "MultiheadAttention": layers(lambda: nn.MultiheadAttention(WIDTH, 1, add_bias_kv=True), lambda a, x: a(x, x, x)[0]),
    "MultiheadAttention, cut by size": Case(
        lambda: nn.MultiheadAttention(WIDTH, 1), lambda m, t: m(*t.floats(3, 4, WIDTH))[0].square().mean()
    ),
    "Transformer": Case(transformer, lambda m, turn: m(*turn.floats(2, 2, 3, 8))[..., 0].square().mean()),
    "channels-last convolution": layers(
        lambda: nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last),
        lambda c, x: c(x.reshape(1, 2, 2, WIDTH)).reshape(4, WIDTH),
    ),
    "BatchNorm": layers(lambda: nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.PReLU()), clip=0.5),
    "Bilinear": layers(lambda: nn.Bilinear(WIDTH, WIDTH, WIDTH), lambda layer, x: layer(x, x).tanh()),
    "EmbeddingBag": layers(lambda: nn.EmbeddingBag(11, WIDTH, padding_idx=0), looked_up),
    "sparse Embedding": tokens_only(lambda: nn.Embedding(30, WIDTH, sparse=True)).but(
        optimizer=partial(torch.optim.SGD, lr=0.1)
    ),
    "SparseAdam": Case(
        lambda: nn.Embedding(30, WIDTH, sparse=True),
        lambda m, t: m(t.tokens(30, 5)).square().mean(),
        torch.optim.SparseAdam,
    ),
    "Embedding with max_norm": tokens_only(lambda: nn.Embedding(30, WIDTH, max_norm=1.0)),
    "AdaptiveLogSoftmax": Case(
        lambda: nn.AdaptiveLogSoftmaxWithLoss(WIDTH, 20, [4, 12], 2),
        lambda m, t: m(t.floats(1, WIDTH), t.tokens(20, 1)).loss,
        steps=5,
    ),
    "ParameterList and ParameterDict": layers(
        lambda: nn.ParameterDict({"a": nn.ParameterList([*torch.randn(2, WIDTH)])}),
        lambda d, x: x * d["a"][0].tanh() + d["a"][1],
    ),
    "weight_norm": layers(lambda: parametrizations.weight_norm(linear())),
    "old weight_norm": layers(lambda: nn.utils.weight_norm(linear())),
    "spectral_norm": layers(lambda: parametrizations.spectral_norm(linear()).eval()),
    "orthogonal": layers(lambda: parametrizations.orthogonal(linear())),
    "pruning": layers(lambda: prune.l1_unstructured(linear(), "weight", 0.5)),
    "TorchScript blocks": Case(partial(Stack, block=lambda: torch.jit.script(Block()))),
    "complex weights": layers(
        lambda: nn.Linear(WIDTH, WIDTH, dtype=torch.cfloat),
        lambda layer, x: (layer(x + 1j) @ layer.weight.mH).real,
        optimizer=adamw,
        clip=0.5,
    ),
    "float64 beside float32": layers(lambda: linear().double(), lambda layer, x: layer(x.double()).float(), clip=0.5),
    "Parameter subclass": layers(tagged),
    "frozen integer and subclass weights": layers(
        quantised, lambda layer, x: layer(x) + (x @ layer.codes.float() * layer.scales).tanh()
    ),
    "non-contiguous weight": layers(transposed),
    "empty, scalar, tiny and unused parameters": Case(
        lambda: Weights(unused=5, **SHAPES), awkward_shapes, adamw, clip=0.5
    ),
}
if not hasattr(torch.jit, "script"):  # as in torch 2.16
    del CASES["TorchScript blocks"]


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(several, transport, stage, name):
    assert_matches(several, CASES[name], stage, transport)


@every_stage
def test_batch_statistics_stay_per_rank_and_in_fp32(two, transport, stage):
    def run(rank):
        case = CASES["BatchNorm"].but(config={"bf16": {"enabled": True, "auto_cast": True}})
        engine = start_case(case, stage, rank, transport)
        train_engine(engine, case)
        return engine.module.blocks[0].layer[1].running_mean.cpu()

    first, second = two.run(run)
    assert first.dtype == torch.float32 and not torch.equal(first, second)


def test_lazy_module_is_refused_until_it_has_run(two):
    def warmed():
        model = nn.Sequential(nn.LazyLinear(5), nn.Linear(5, 3))
        squares(model.to(Turn(0, 0, 0).floats(1).device), Turn(0, 0, 0))
        return model

    for raised in two.attempt(lambda rank: start_case(Case(lambda: nn.LazyLinear(3)), 3, rank, "pairwise")):
        assert "weight has no shape yet. Run one forward pass" in raised.message
    assert_matches(two, Case(warmed), 3, "pairwise")
