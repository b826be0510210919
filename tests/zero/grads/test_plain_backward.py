"""`loss.backward()` in place of `engine.backward(loss)`."""

import contextlib
import signal

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.models import Weights
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
    weights_of,
)
from tests.support.ranks import after_task
from tests.zero.params.test_autograd import Adapted, running
from zerofit import ZerofitError
from zerofit.engine.engine import insides_of


def train(engine, case, backward=torch.Tensor.backward):
    for step in range(case.steps):
        for micro in range(case.accumulation):
            losses = case.loss(engine, Turn(step, micro, engine.rank))
            for loss in [losses] if isinstance(losses, torch.Tensor) else losses:
                backward(loss)
            engine.step()
    return weights_of(engine.module, engine.full_state_dict())


def reentrant(stack, x):
    x.requires_grad_()
    for block in stack.blocks:
        x = checkpoint(block, x, use_reentrant=True)
    return x


def only_adapters():
    model = running(reentrant, block=Adapted).model()
    model.first.requires_grad_(False)
    model.head.requires_grad_(False)
    return model


def penalised(model, turn):
    loss = squares(model, turn)
    (gradient,) = torch.autograd.grad(loss, model.head.weight, create_graph=True)
    return loss + gradient.square().sum()


CASES = {
    "stack": Case(),
    "all gradients inside reentrant checkpoints": Case(only_adapters),
    "ranks skip blocks": running(
        lambda stack, x, rank: stack.blocks[rank](x),
    ).but(loss=lambda model, turn: model(turn.floats(4, 7), turn.rank).square().mean()),
    "ranks differ in their backwards": Case(
        loss=lambda model, turn: [squares(model, turn) for _ in range(turn.rank + 1)]
    ),
    "autograd.grad first": Case(loss=penalised),
}


@every_stage
@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_plain_pytorch(two, transport, stage, name):
    case = CASES[name].but(accumulation=3, clip=0.5)
    for weights in two.run(lambda rank: train(start_case(case, stage, rank, transport), case)):
        assert_same_weights(weights, train_plain(case, 2))


@every_stage
def test_it_mixes_with_the_engines_own_and_with_hooks(two, transport, stage):
    def model_with_hooks():
        stack = Case().model()

        def mask(parameter):
            parameter.grad[0] = 0

        stack.head.bias.register_post_accumulate_grad_hook(mask)
        stack.head.weight.register_post_accumulate_grad_hook(mask)
        return stack

    case = Case(model_with_hooks, accumulation=2)

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        turns = iter([torch.Tensor.backward, engine.backward, engine.backward, torch.Tensor.backward] * 2)
        return train(engine, case, lambda loss: next(turns)(loss)), engine.step_loss

    for weights, loss in two.run(run):
        assert_same_weights(weights, train_plain(case, 2))
        assert loss is None


@every_stage
def test_a_loss_through_two_engines_counts_each_ones_accumulation(two, transport, stage):
    def run(rank):
        gradients = []
        for backward in (lambda engine, loss: loss.backward(), lambda engine, loss: engine.backward(loss)):
            first = start_case(Case(accumulation=4), stage, rank, transport)
            second = start_case(Case(lambda: torch.nn.Linear(3, 2), accumulation=4), 3, rank, transport)
            backward(first, second(first(Turn(0, 0, rank).floats(4, 7))).square().mean())
            gradients.append([first.full_tensor("first.weight", "gradient"), second.full_tensor("weight", "gradient")])
        assert_same_weights(*gradients)

    two.run(run)


@every_stage
def test_fp16_takes_a_scaled_loss_and_refuses_another(two, transport, stage):
    config = {"fp16": {"enabled": True, "initial_scale_power": 8, "auto_cast": True}}
    case = Case(accumulation=3, config=config)

    def run(rank):
        engine, other = (start_case(case, stage, rank, transport) for _ in range(2))
        with pytest.raises(ZerofitError, match=r"engine.scale\(loss\).backward\(\)"):
            squares(engine, Turn(0, 0, rank)).backward()
        assert_same_bits(train(engine, case, lambda loss: engine.scale(loss).backward()), train_engine(other, case))
        assert engine.step_loss == other.step_loss and not engine.skipped_steps

    two.run(run)


@every_stage
@pytest.mark.parametrize("failing", [[1], [0, 1]], ids=["one rank", "all ranks"])
def test_after_an_error_in_it_a_step_is_refused_until_the_gradient_is_dropped(two, transport, stage, failing):
    def fail(_gradient):
        raise ArithmeticError("on purpose")

    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        x = Turn(9, 0, rank).floats(4, 7).requires_grad_()
        if rank in failing:
            x.register_hook(fail)
        with pytest.raises((ArithmeticError, ZerofitError)):
            engine(x).sum().backward()
            engine.step()
        if rank in failing:
            engine.module.zero_grad()
            with pytest.raises(ZerofitError, match=r"only engine.zero_grad\(\) drops"):
                engine.step()
        engine.zero_grad()
        return train(engine, Case())

    for weights in two.run(run):
        assert_same_weights(weights, train_plain(Case(), 2))


@every_stage
def test_inner_passes_of_reentrant_checkpoints_count_as_one(two, transport, stage):
    def run(rank):
        engine = start_case(Case(only_adapters), stage, rank, transport)
        squares(engine, Turn(0, 0, rank)).backward()
        return insides_of(engine).model.reducer.history.backwards

    assert two.run(run) == [1, 1]


def test_scaled_losses_of_two_engines_add_up_and_autograd_grad_is_no_pass(two, transport):
    def run(rank):
        cases = (Case(lambda: Weights(a=70), config={"fp16": {"enabled": True, "loss_scale": n}}) for n in (4, 64))
        first, second = (start_case(case.but(accumulation=2), 2, rank, transport) for case in cases)
        (scaled,) = torch.autograd.grad(first.scale(first(a=3.0)), first.a)
        (first.scale(first(a=1.0)) + second.scale(second(a=1.0))).backward()
        return [set(each.tolist()) for each in (scaled, first.a.grad, second.a.grad)]

    assert two.run(run)[0] == [{12}, {0.5}, {0.5}]


@pytest.mark.parametrize("stage", [2, 3])
def test_ctrl_c_waits_for_its_end_and_a_load_makes_up_for_an_error(two, transport, stage, tmp_path):
    def run(rank):
        engine = start_case(Case(), stage, rank, transport)
        after_task(contextlib.ExitStack()).callback(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for error, hook in (
            (KeyboardInterrupt, lambda _: signal.raise_signal(signal.SIGINT)),
            (ZeroDivisionError, lambda _: 1 / 0),
        ):
            x = Turn(9, 0, rank).floats(4, 7).requires_grad_()
            x.register_hook(hook)
            with pytest.raises(error):
                engine(x).sum().backward()
            if error is KeyboardInterrupt:
                assert not insides_of(engine).model.state.was_cut_short
                engine.zero_grad()
                engine.save_checkpoint(tmp_path)
        engine.load_checkpoint(tmp_path)
        return train(engine, Case())

    assert_same_weights(two.run(run)[0], train_plain(Case(), 2))
