"""optimizer.state_dict() and load_state_dict() after initialize."""

import copy

import pytest
import torch

from tests.support.models import Block, Stack
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    squares,
    start_case,
    train_engine,
)
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import BOTH_KINDS
from zerofit import ZerofitError
from zerofit.engine.engine import insides_of

OPTIMIZERS = {
    "SGD": sgd,
    "AdamW": adamw,
    "groups": lambda p: torch.optim.NAdam([{"params": p[3:], "lr": 0.02}, {"params": p[:3]}], eps=1e-4),
    "Adafactor": torch.optim.Adafactor,
}


def plain_run(case, size, steps):
    model = case.build()
    optimizer = case.optimizer(list(model.parameters()))
    for step in range(steps):
        for rank in range(size):
            (squares(model, Turn(step, 0, rank)) / size).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.cpu().state_dict(), optimizer.state_dict()


def assert_same_state(actual, expected):
    assert actual["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(actual["state"], expected["state"], rtol=1e-4, atol=1e-6, check_device=False)


def assert_is_plain_pytorchs_both_ways(ranks, case, start, size):
    weights, saved = plain_run(case, size, 3)

    def run(rank):
        engine = start(rank)
        train_engine(engine, case)
        assert_same_state(engine.optimizer.state_dict(), saved)

        engine = start(rank)
        train_engine(engine, case, [7])  # state that the load must replace
        for name, value in weights.items():
            engine.set_full_tensor(name, "weight", value)
        given, groups = copy.deepcopy(saved), list(engine.optimizer.param_groups)
        groups[0]["lr"] = 123
        engine.optimizer.load_state_dict(given)
        trained = train_engine(engine, case, range(3, 5))
        assert_same_bits(given["state"], saved["state"])
        assert list(map(id, groups)) == list(map(id, engine.optimizer.param_groups))
        return trained

    assert_same_weights(ranks.run(run)[-1], plain_run(case, size, 5)[0])


@every_stage
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_they_give_and_take_what_plain_pytorch_has(several, transport, stage, name):
    case = Case(optimizer=OPTIMIZERS[name])
    assert_is_plain_pytorchs_both_ways(
        several, case, lambda rank: start_case(case, stage, rank, transport), several.size
    )


@pytest.mark.parametrize("state", ["cpu", "nvme"])
@pytest.mark.parametrize("name", ["AdamW", "Adafactor"])
def test_with_offload(two, tmp_path, state, name):
    case = Case(optimizer=OPTIMIZERS[name], config=offloading(state, "none", tmp_path))

    def start(rank):
        play_a_gpu()
        return start_case(case, 3, rank, BOTH_KINDS[0])

    assert_is_plain_pytorchs_both_ways(two, case, start, 2)


@pytest.mark.parametrize(
    ("config", "size"),
    [
        ({"zero_optimization": {"shard_size": 2}}, 4),
        ({"tensor_parallel": {"size": 2, "plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}}, 2),
    ],
    ids=["hybrid", "tensor parallel"],
)
def test_on_a_mesh(four, config, size):
    case = Case(lambda: Stack(block=lambda: Block(hidden=20)), optimizer=adamw, config=config)
    assert_is_plain_pytorchs_both_ways(four, case, lambda rank: start_case(case, 3, rank, BOTH_KINDS[0]), size)


def test_several_optimizers_in_bf16_keep_their_fp32_state(two):
    case = Case(
        optimizer=lambda p: [adamw(p[:5]), torch.optim.Adafactor(p[5:])],
        config={"bf16": {"enabled": True, "auto_cast": True}},
    )

    def run(rank):
        first, second = (start_case(case, 2, rank, BOTH_KINDS[0]) for _ in range(2))
        for name, value in train_engine(first, case).items():
            second.set_full_tensor(name, "weight", value)
        second.optimizer.load_state_dict(first.optimizer.state_dict())
        assert_same_bits(*(train_engine(each, case, range(3, 5)) for each in (first, second)))
        assert_same_bits(*(each.optimizer.parts[1].state_dict()["state"] for each in (first, second)))

    two.run(run)


def test_misuse_is_an_error_and_changes_nothing(two):
    case = Case(optimizer=adamw)

    def run(rank):
        engine = start_case(case, 3, rank, BOTH_KINDS[0])
        train_engine(engine, case)
        saved = engine.optimizer.state_dict()
        with pytest.raises(ZerofitError, match=r"got a exp_avg of shape \(7,\) for first.weight"):
            engine.optimizer.load_state_dict(saved | {"state": {0: saved["state"][1]}})
        with pytest.raises(ZerofitError, match=r"Rank 0 is in optimizer.state_dict\(\) while rank 1"):
            engine.full_state_dict() if rank else engine.optimizer.state_dict()
        assert_same_bits(engine.optimizer.state_dict()["state"], saved["state"])

    two.run(run)


def test_a_lazy_one_is_saved_as_any_other_and_a_plain_step_count_loads(two, tmp_path):
    case = Case(optimizer=adamw)

    def run(rank):
        engine, other = (start_case(case, 3, rank, BOTH_KINDS[0]) for _ in range(2))
        for each in (engine, other):
            train_engine(each, case)
        insides_of(engine).model.optimizer_dicts.are_lazy = True
        unused = engine.optimizer.state_dict()
        torch.save(engine.optimizer.state_dict(), tmp_path / str(rank))
        saved = torch.load(tmp_path / str(rank))
        for entry in saved["state"].values():
            entry["step"] = int(entry["step"])
        engine.optimizer.load_state_dict(saved)
        assert_same_bits(*(train_engine(each, case, range(3, 5)) for each in (engine, other)))
        with pytest.raises(ZerofitError, match="from before a step"):
            dict(unused["state"])

    two.run(run)
