"""Small parameters that stay in full on every rank at stage 3."""

import pytest
import torch

from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import DEVICE
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import BOTH_KINDS
from tests.zero.params import test_autograd, test_modules
from zerofit import ZerofitError

RELEASING = BOTH_KINDS[0]
UNUSUAL = test_autograd.CASES | test_modules.CASES


def persisting(case, threshold=21, **zero):
    """By default the norms, the biases and the head."""
    section = {**case.config.get("zero_optimization", {}), "stage3_param_persistence_threshold": threshold, **zero}
    return case.but(config=case.config | {"zero_optimization": section})


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if index % 6 else []) for index, name in enumerate(UNUSUAL)],
)
@pytest.mark.parametrize("threshold", [21, 100_000], ids=["some", "all"])
def test_unusual_models_match_plain_pytorch(two, name, threshold):
    assert_matches(two, persisting(UNUSUAL[name], threshold), 3, RELEASING)


@pytest.mark.parametrize("weights", ["none", "cpu", "nvme"])
@pytest.mark.parametrize("optimizer", [adamw, torch.optim.Adafactor])
def test_writes_count_and_one_rank_alone_can_read_and_run_them(several, weights, optimizer, tmp_path):
    @torch.no_grad()
    def write(model, step):
        model.blocks[1].norm.weight.mul_(0.5)
        model.blocks[2].up.bias.data.add_(0.1)
        model.head.weight.data = model.head.weight * 0.9

    case = persisting(Case(optimizer=optimizer, before_step=write, config=offloading(weights, weights, tmp_path)))

    def run(rank):
        play_a_gpu()
        engine = start_case(case, 3, rank, RELEASING)
        trained = train_engine(engine, case)
        if rank == 1:
            assert_same_bits(engine.blocks[3].down.bias.cpu(), trained["blocks.3.down.bias"])
            ones = torch.ones(7, device=DEVICE)
            assert_same_weights(engine.head(ones).cpu(), trained["head.weight"].sum(1) + trained["head.bias"])
            with pytest.raises(ZerofitError, match=r"first.weight is sharded"):
                engine.first.weight.sum()
        return trained

    assert_same_weights(several.run(run)[1], train_plain(case, several.size))


@pytest.mark.parametrize("config", [{}, {"bf16": {"enabled": True, "auto_cast": True}}], ids=["fp32", "bf16"])
def test_they_follow_a_load_and_a_write_to_the_shards(two, config, tmp_path):
    case = Case(optimizer=adamw, config=config)

    def run(rank):
        saving = start_case(case, 3, rank, RELEASING)
        train_engine(saving, case)
        saving.save_checkpoint(tmp_path)
        engine = start_case(persisting(case), 3, rank, RELEASING)
        engine.load_checkpoint(tmp_path)
        for each in (saving, engine):
            each.set_full_tensor("head.bias", "weight", torch.full((3,), 0.123))
            with each.gathered():
                each.first.bias.data.fill_(rank + 1.0)
        assert set(engine.first.bias.tolist()) == {1}
        assert_same_bits(*(train_engine(each, case, range(3, 5)) for each in (engine, saving)))

    two.run(run)


def test_the_plan_knows_their_bytes_and_their_limit(two):
    def run(rank):
        engine = start_case(persisting(Case(), model_persistence_threshold=20), 3, rank, RELEASING)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.step()
        rows = [row for row in engine.memory_report().rows if row.kind == "weights"]
        assert [row.planned for row in rows] == [row.measured for row in rows]
        return [name for name, parameter in engine.module.named_parameters() if type(parameter) is torch.nn.Parameter]

    assert two.run(run)[0] == ["first.bias", "blocks.0.norm.weight", "head.bias"]


def test_weights_that_are_swapped_out_through_data_come_back(two):
    case = persisting(Case())

    def run(rank):
        engine = start_case(case, 3, rank, RELEASING)
        trained, bias = train_engine(engine, case), engine.head.bias
        with engine.gathered():
            old, bias.data = bias.data, torch.zeros_like(bias)
        assert not engine.full_tensor(bias).any()
        bias.data = old
        assert_same_bits(engine.full_state_dict(), trained)

    two.run(run)
