import pytest
import torch

from tests.integrations import test_transformers
from tests.support.models import Block, Stack
from tests.support.parity import Case, Turn, assert_matches, assert_same_bits, every_stage, start_case, train_engine
from tests.support.transports import TRANSPORTS
from tests.zero.params import test_autograd, test_modules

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
