import pytest
import torch
from torch import nn

from tests.support.models import TiedLanguageModel
from tests.support.parity import (
    Case,
    assert_same_bits,
    every_stage,
    start_case,
    train_engine,
)
from tests.support.transports import TRANSPORTS


@every_stage
@pytest.mark.parametrize("half", [False, True])
def test_gathered_shows_full_weights_and_keeps_what_one_rank_wrote(three, transport, stage, half):
    case = Case(
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0),
        config={"bf16": {"enabled": half, "auto_cast": True}},
    )

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        block, before = engine.module.blocks[1], engine.full_state_dict()
        with engine.gathered(block, engine.module.head.bias):
            assert torch.equal(block.up.weight.cpu(), before["blocks.1.up.weight"].to(block.up.weight.dtype))
            if rank == 0:
                block.up.weight.data.fill_(2)
                engine.module.head.bias.data = torch.full_like(engine.module.head.bias, 3)
            if rank == 2:
                nn.init.constant_(block.down.weight, 4)
        for name, value in {"blocks.1.up.weight": 2, "head.bias": 3, "blocks.1.down.weight": 4}.items():
            before[name].fill_(value)
        assert_same_bits(train_engine(engine, case), dict(before))

    three.run(run)


@every_stage
def test_full_state_dict_loads_into_a_plain_model(two, stage):
    def model():
        tied = TiedLanguageModel()
        tied.register_buffer("count", torch.randint(1000, (3,)))
        return tied

    def run(rank):
        engine = start_case(Case(model), stage, rank, TRANSPORTS[0])
        return engine.full_state_dict(), engine.full_state_dict(rank0_only=True)

    (first, first_only), (second, second_only) = two.run(run)
    expected = Case(model).build().cpu().state_dict()
    for state in (first, first_only, second):
        assert_same_bits(state, expected)
        model().load_state_dict(state)
    assert second_only == {} and first["head.weight"] is first["embedding.weight"]
