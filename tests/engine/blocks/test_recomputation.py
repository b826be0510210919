import gc
import random
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.integrations import test_transformers
from tests.support.models import WIDTH, Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_bits,
    every_stage,
    squares,
    start_case,
    train_engine,
)
from tests.support.transports import TRANSPORTS
from tests.zero.params import test_autograd, test_modules
from zerofit import ZerofitError

pytestmark = pytest.mark.filterwarnings("ignore")
ON = {"activation_checkpointing": {"enabled": True}}
CASES = {
    "plain blocks": Case(accumulation=2),
    "frozen base": test_autograd.running(None, block=test_autograd.Adapted),
    "opaque output": test_autograd.CASES["opaque output"],
    "gradient penalty": test_autograd.CASES["gradient penalty on the input"],
    **{name: test_transformers.CASES[name].but(clip=1.0) for name in ("GPT-2", "LoRA", "T5")},
}


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", CASES)
def test_matches_plain_pytorch(two, transport, stage, name):
    assert_matches(two, CASES[name].but(config=ON), stage, transport)


@every_stage
@pytest.mark.parametrize(("fraction", "runs"), [(0, [1, 1, 1, 1]), (0.5, [2, 2, 1, 1]), (1, [2, 2, 2, 2])])
def test_the_first_blocks_run_twice(two, stage, fraction, runs):
    case = Case(config={"activation_checkpointing": {"enabled": True, "fraction": fraction}})

    def run(rank):
        engine, seen = start_case(case, stage, rank, TRANSPORTS[0]), []
        for index, block in enumerate(engine.module.blocks):
            block.norm.register_forward_hook(lambda *_, index=index: seen.append(index))
        engine.backward(case.loss(engine, Turn(0, 0, rank)))
        return [seen.count(index) for index in range(4)]

    assert two.run(run) == [runs] * 2


class Dropping(Block):
    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x), 0.3)


STATEFUL = {
    "dropout": Case(lambda: Stack(block=Dropping)),
    "dropout, called by keyword": test_autograd.running(lambda m, x: m.blocks[1](x=m.blocks[0](x=x)), block=Dropping),
    "BatchNorm": test_modules.CASES["BatchNorm"],
    "spectral_norm": test_modules.layers(lambda: torch.nn.utils.parametrizations.spectral_norm(test_modules.linear())),
}


@pytest.mark.parametrize("name", STATEFUL)
def test_dropout_and_buffers_are_as_without_it(two, name):
    case = STATEFUL[name]

    def run(rank, config):
        train_engine(engine := start_case(case.but(config=config), 3, rank, TRANSPORTS[0]), case)
        return engine.full_state_dict()

    assert_same_bits(*two.run(lambda rank: [run(rank, ON), run(rank, {})])[0])


class Changing(Block):
    """`change(block, x)` runs first, and gives a factor."""

    def __init__(self, change):
        super().__init__()
        self.change, self.calls, self.history, self.mean = change, 0, [], torch.zeros(WIDTH)
        self.means = [torch.zeros(WIDTH)]
        self.python, self.numpy, self.torch = random.Random(1), np.random.default_rng(1), torch.Generator("cpu")
        self.frozen = torch.nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.table = torch.nn.Parameter(torch.zeros(10_000, WIDTH), requires_grad=False)

    def forward(self, x):
        return x + (self.change(self, x.detach().mean(0)) * super().forward(x)).tanh()


def count(block, _):
    block.calls += 1
    return block.calls / 3


def from_call(first, change):
    return lambda block, x: change(block, x) if count(block, x) >= first / 3 else 1


def clamp(block, _):
    with torch.no_grad():
        block.up.weight.clamp_(-0.2, 0.2)
    return 1


def begin_from_data(block, x):
    if not hasattr(block, "first"):
        block.first = x.exp()
    return block.first


CHANGES = {
    "Python's generator": lambda *_: random.random(),
    "numpy's generator": lambda *_: np.random.rand(),
    "generators of its own": lambda b, _: (
        b.python.random() + b.numpy.random() + torch.rand((), generator=b.torch, device="cpu")
    ),
    "a counter": count,
    "a list": lambda block, _: block.history.append(1) or len(block.history),
    "an attribute made at the first call": begin_from_data,
    "a tensor attribute": lambda block, x: block.mean.lerp_(x.cpu(), 0.3).sum().item(),
    "a tensor in a list": lambda block, x: block.means[0].lerp_(x.cpu(), 0.3).sum().item(),
    "a tensor that grows": lambda block, _: len(block.mean.resize_(len(block.mean) + 1).zero_()),
    "a frozen average": lambda block, x: block.frozen.lerp_(x, 0.3) + 1,
    "a frozen average, from a later call on": from_call(3, lambda block, x: block.frozen.data.lerp_(x, 0.3) + 1),
    "a large table, through data": lambda block, x: block.table.data.add_(x)[0] + 1,
    "a trained weight that decays": lambda block, _: block.down.bias.data.mul_(0.9).sum(),
    "a clamp, from a later call on": from_call(3, clamp),
}


def with_and_without(ranks, case, stage):
    def run(rank, config):
        random.seed(0), np.random.seed(0)
        engine = start_case(case.but(config=config), stage, rank, TRANSPORTS[0])
        return train_engine(engine, case), random.random(), np.random.rand()

    return ranks.run(lambda rank: [run(rank, ON), run(rank, {})])[0]


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("name", CHANGES)
def test_second_pass_starts_where_the_first_did_and_leaves_no_trace(two, stage, name):
    def loss(model, turn):  # alike on all ranks, as writes to weights must be
        return squares(model, Turn(turn.step, turn.micro, 0))

    case = Case(lambda: Stack(block=lambda: Changing(CHANGES[name]), depth=2), loss, accumulation=2)
    assert_same_bits(*with_and_without(two, case, stage))


def test_a_pretrained_models_blocks_repeat_their_first_pass_too(two):
    def model():
        llama = test_transformers.CASES["Llama"].model()
        for layer in llama.model.layers:
            layer.mlp.register_forward_pre_hook(lambda _, inputs: inputs[0] * random.random())
        return llama

    assert_same_bits(*with_and_without(two, test_transformers.CASES["Llama"].but(model=model), 3))


def test_write_that_begins_too_late_to_be_undone_is_named(one):
    case = Case(lambda: Stack(block=lambda: Changing(from_call(2, lambda b, x: b.table.add_(x)[0] + 1))), config=ON)

    def run(rank):
        with pytest.raises(ZerofitError, match="Changing has begun to write table only in mid-run"):
            train_engine(start_case(case, 3, rank, TRANSPORTS[0]), case)

    one.run(run)


@pytest.mark.parametrize(("keep", "trains"), [(lambda tensor: [tensor], False), (lambda t: SimpleNamespace(t=t), True)])
def test_a_block_that_keeps_an_output_does_not_keep_all_earlier_batches(one, keep, trains):
    class Logging(Block):
        def forward(self, x):
            self.logged = keep(x.square().mean())
            return super().forward(x)

    def run(rank):
        engine, batches = start_case(Case(lambda: Stack(block=Logging), config=ON), 1, rank, TRANSPORTS[0]), []
        for step in range(8):
            batches.append(weakref.ref(batch := Turn(step, 0, 0).floats(4, WIDTH).requires_grad_()))
            loss = engine.module.blocks[0](batch).sum()
            if trains:
                engine.backward(loss)
                engine.step()
        gc.collect()
        return sum(each() is not None for each in batches)

    assert one.run(run)[0] <= 2


def test_a_generator_that_the_block_does_not_use_is_not_rewound_under_another_thread(one):
    def run(rank):
        engine, drawn = start_case(Case(config=ON), 1, rank, TRANSPORTS[0]), []
        loss = squares(engine, Turn(0, 0, 0))
        for block in engine.module.blocks:
            block.norm.register_forward_hook(lambda *_: drawn.extend((random.random(), np.random.rand())))
        engine.backward(loss)
        return drawn

    assert len(set(one.run(run)[0])) == 8
