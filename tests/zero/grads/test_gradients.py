import contextlib

import pytest
import torch

from tests.support.models import WIDTH, Weights
from tests.support.parity import (
    Case,
    Turn,
    adamw,
    assert_matches,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
    weights_of,
)
from zerofit import ZerofitError


@every_stage
@pytest.mark.parametrize(("size", "accumulation"), [(1, 6), (2, 3), (3, 2), (3, 1)])
def test_any_split_of_one_global_batch_gives_the_same_update(ranks_of, transport, stage, size, accumulation):
    def share(size, accumulation):
        return lambda m, t: (
            m(Turn(t.step, 0, 0).floats(6, WIDTH).chunk(size * accumulation)[t.micro * size + t.rank]).square().mean()
        )

    case = Case(loss=share(size, accumulation), accumulation=accumulation, clip=0.1)
    weights = ranks_of(size).run(lambda rank: train_engine(start_case(case, stage, rank, transport), case))
    assert_same_weights(weights[0], train_plain(Case(loss=share(1, 1), clip=0.1), 1))


def one_row(row, turn):
    return torch.eye(3, device=turn.floats(1).device)[row, :, None] * turn.floats(3, 50)


@every_stage
@pytest.mark.parametrize(
    "case",
    [
        Case(lambda: Weights(w=(3, 50)), lambda m, turn: [m(w=one_row(row, turn)) for row in range(3)]),
        Case(lambda: Weights(w=(3, 50)), lambda m, turn: m(w=one_row(turn.micro, turn)), accumulation=3),
        Case(loss=lambda m, turn: squares(m, turn) * (turn.micro == 2) * turn.rank, accumulation=3),
    ],
    ids=["three backwards, then a step", "a row in each micro-batch", "only the last micro-batch counts"],
)
def test_every_backward_counts(several, transport, stage, case):
    assert_matches(several, case, stage, transport)


@every_stage
def test_no_sync_changes_nothing_even_if_only_one_rank_uses_it(three, transport, stage):
    case = Case(accumulation=2)

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        with engine.no_sync() if rank == 1 else contextlib.nullcontext():
            return train_engine(engine, case)

    assert_same_weights(three.run(run)[0], train_plain(case, 3))


@every_stage
def test_parameter_that_no_rank_used_is_untouched_and_its_step_count_stands(three, transport, stage):
    def loss(model, turn):
        return model(a=1.0, **({"b": 1.0} if (turn.step, turn.rank, turn.micro) == (1, 2, 0) else {}))

    case = Case(lambda: Weights(a=70, b=70, c=70), loss, adamw, accumulation=2)

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        weights = train_engine(engine, case)
        assert [engine.full_tensor(name, "step").item() for name in "ab"] == [3, 1] and weights["c"].eq(1).all()
        return weights

    assert_same_weights(three.run(run)[0], train_plain(case, 3))


@every_stage
@pytest.mark.parametrize("optimizer", [adamw, torch.optim.Adafactor])
def test_gradient_weight_and_state_can_be_read_and_written_whole(three, transport, stage, optimizer):
    case, name, key = (
        Case(optimizer=optimizer, clip=0.5),
        "blocks.1.up.weight",
        "exp_avg" if optimizer is adamw else "row_var",
    )
    model = case.build()
    plain, parameter, expected = optimizer(model.parameters()), model.get_parameter(name), []
    for step in range(3):
        for rank in range(3):
            (squares(model, Turn(step, 0, rank)) / 3).backward()
        expected.append(parameter.grad.clone())
        parameter.grad = parameter.grad * 50 + 1
        expected.append(torch.nn.utils.clip_grad_norm_(model.parameters(), case.clip).item())
        plain.step()
        plain.zero_grad()
        expected += [plain.state[parameter][key].clone(), parameter.detach().clone()]
        plain.state[parameter][key].mul_(2)
        parameter.data.mul_(0.5)

    def run(rank):
        engine, seen = start_case(case, stage, rank, transport), []
        for step in range(3):
            assert engine.full_tensor(name, "gradient") is None
            engine.backward(squares(engine, Turn(step, 0, rank)))
            seen.append(engine.full_tensor(engine.module.get_parameter(name), "gradient"))
            engine.set_full_tensor(name, "gradient", seen[-1] * 50 + 1)
            engine.step()
            seen += [engine.get_global_grad_norm(), engine.full_tensor(name, key), engine.full_tensor(name)]
            engine.set_full_tensor(name, key, seen[-2] * 2)
            engine.set_full_tensor(name, "weight", seen[-1] * 0.5)
        torch.testing.assert_close(seen, expected, rtol=1e-5, atol=2e-6, check_device=False)
        return weights_of(engine.module, engine.full_state_dict())

    assert_same_weights(three.run(run)[1], weights_of(model, model.state_dict()))


@every_stage
def test_whole_tensors_are_unscaled_and_keep_fp32_digits_under_fp16(two, transport, stage):
    case = Case(
        lambda: Weights(a=70, b=70),
        optimizer=lambda p: torch.optim.SGD(p, lr=1),
        config={"fp16": {"enabled": True, "loss_scale": 64}},
    )

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        engine.set_full_tensor("a", "weight", torch.full((70,), 3 + 2**-20))
        assert engine(a=1.0).item() == 210
        engine.backward(engine(a=1.0 + 2 * rank))
        assert engine.full_tensor("a", "gradient").eq(2).all()
        engine.set_full_tensor("b", "gradient", torch.full((70,), 4.0))
        engine.step()
        assert engine.full_tensor("a").eq(1 + 2**-20).all() and engine.full_tensor("b").eq(-3).all()
        for arguments, message in [
            (("c",), "no parameter like 'c'"),
            (("a", "exp_avg"), "no optimizer state 'exp_avg'"),
        ]:
            with pytest.raises(ZerofitError, match=message):
                engine.full_tensor(*arguments)
        with pytest.raises(ZerofitError, match=r"has shape \(70,\), not \(7,\)"):
            engine.set_full_tensor("a", "weight", torch.ones(7))

    two.run(run)
