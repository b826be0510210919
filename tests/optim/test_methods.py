"""Optimizers that write the weights outside `step`."""

import functools
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from tests.support.parity import (
    Case,
    Turn,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.transports import TRANSPORTS
from zerofit import RankError
from zerofit.torch_internals import has_replaced_step


class Averaging(torch.optim.Optimizer):
    """SGD that can swap its weights for their running mean, as schedule-free optimizers and SWA do."""

    def __init__(self, parameters, couples=False):
        super().__init__(parameters, {"lr": 0.05, "is_swapped": False})
        self.couples = couples

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            used = [each for each in group["params"] if each.grad is not None]
            scale = 1 / sum(each.grad.norm() for each in used) if self.couples else 1
            for each in used:
                each.sub_(group["lr"] * scale * each.grad)
                self.state[each].setdefault("mean", each.clone()).lerp_(each, 0.5)

    def swap(self, wanted):
        for group in (group for group in self.param_groups if group["is_swapped"] != wanted):
            group["is_swapped"] = wanted
            for each in group["params"]:
                if mean := self.state.get(each):
                    each.data, mean["mean"] = mean["mean"], each.data.clone()

    def rate(self):
        return self.param_groups[0]["lr"]


def validate_between_steps(model, optimizer, train):
    losses = []
    for step in range(3):
        train(step)
        optimizer.swap(True)
        with torch.no_grad():
            losses.append(squares(model, Turn(9, 0, 0)).cpu())
        optimizer.swap(False)
    return losses


@every_stage
@pytest.mark.parametrize("couples", [False, True])
def test_every_rank_computes_with_what_a_method_wrote(several, transport, stage, couples):
    case, size = Case(optimizer=lambda parameters: Averaging(parameters, couples)), several.size

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        losses = validate_between_steps(engine, engine.optimizer, lambda step: train_engine(engine, case, [step]))
        return losses, engine.full_state_dict()

    def train(step):
        sum(squares(model, Turn(step, 0, rank)) / size for rank in range(size)).backward()
        optimizer.step()
        optimizer.zero_grad()

    model = case.build()
    optimizer = case.optimizer(list(model.parameters()))
    expected = validate_between_steps(model, optimizer, train), model.cpu().state_dict()
    for result in several.run(run):
        assert_same_weights(result, expected)


def test_a_method_needs_the_other_ranks_only_if_it_goes_through_the_parameters(two):
    def run(rank):
        engine = start_case(case := Case(optimizer=Averaging), 3, rank, TRANSPORTS[0])
        if rank == 0:
            engine.optimizer.swap(False)
            assert engine.optimizer.rate() == 0.05
        train_engine(engine, case)
        with pytest.raises(RankError, match=r"Rank 0 is in optimizer.swap\(\) while rank 1 is in engine.full_state"):
            engine.full_state_dict() if rank else engine.optimizer.swap(True)

    two.run(run)


def test_a_method_between_micro_batches_keeps_their_gradients(two, transport):
    case = Case(optimizer=Averaging, accumulation=2)

    def swapping(engine, turn):
        engine.optimizer.swap(True)
        engine.optimizer.swap(False)
        return squares(engine, turn)

    def run(rank):
        return [train_engine(start_case(case, 2, rank, transport), each) for each in (case, case.but(loss=swapping))]

    assert_same_weights(*two.run(run)[0])


class Swapping(Averaging):
    def scale_each(self, factors):
        for each, factor in zip(self.param_groups[0]["params"], factors, strict=True):
            each.data.mul_(factor)

    def size(self):
        return sum(each.numel() for group in self.param_groups for each in group["params"])

    def take_means(self):
        for each, state in self.state.items():
            each.data.copy_(state["mean"])

    @contextmanager
    def averaged(self):
        parameters = list(self.param_groups[0]["params"])
        kept = [each.data for each in parameters]
        for each in parameters:
            each.data = self.state[each]["mean"]
        yield
        for each, values in zip(parameters, kept, strict=True):
            each.data = values


def inside_averaged(optimizer, model):
    with optimizer.averaged(), torch.no_grad():
        return squares(model, Turn(9, 0, 0)).cpu()


CALLS = {
    "pairs the parameters with a list": lambda optimizer, _: optimizer.scale_each(torch.linspace(0.5, 1, 28).tolist()),
    "counts the weights": lambda optimizer, _: optimizer.size(),
    "goes through the state": lambda optimizer, _: optimizer.take_means(),
    "gives a context": inside_averaged,
}


@every_stage
@pytest.mark.parametrize("name", CALLS)
def test_a_method_finds_all_parameters_and_their_state(two, transport, stage, name):
    def calling(results):
        made = []
        return Case(
            optimizer=lambda parameters: made.append(Swapping(parameters)) or made[0],
            before_step=lambda model, step: step == 2 and results.append(CALLS[name](made[0], model)),
        )

    def run(rank):
        case = calling(results := [])
        return train_engine(start_case(case, stage, rank, transport), case), results

    expected = train_plain(calling(results := []), 2), results
    assert_same_weights(two.run(run), [expected] * 2)


def test_a_scheduler_is_not_taken_for_a_replaced_step():
    optimizer = torch.optim.SparseAdam([torch.ones(1, requires_grad=True)])
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with mock.patch.object(type(optimizer), "step", torch.compiler.disable(type(optimizer).step)):  # as dynamo does
        assert not has_replaced_step(optimizer)
    optimizer.step = functools.wraps(optimizer.step)(lambda: None)
    assert has_replaced_step(optimizer)
