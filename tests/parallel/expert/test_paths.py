"""Ranks of one expert-parallel group that do different things, and errors on one of them."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from tests.integrations.kit import refusal
from tests.support.language_models import RECOMPUTED
from tests.support.mixtures import Mixture, MixtureBlock, mixture_case
from tests.support.parity import (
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
from tests.support.ranks import Raised
from tests.support.tiers import offloading
from tests.support.transports import LATE
from zerofit.errors import RankError


def along(path_of):
    return lambda model, turn: model(turn.floats(4 + turn.rank, 7), path_of(turn)).square().mean()


def discarding(model, turn):
    if turn.rank == turn.step:
        model(turn.floats(3, 7, salt="discarded"))
    return squares(model, turn)


def two_losses(model, turn):
    losses = [squares(model, turn), model(turn.floats(2, 7, salt="second")).abs().mean()]
    return losses[::-1] if turn.rank % 2 else losses


def with_input_gradient(model, turn):
    inputs = turn.floats(4, 7).requires_grad_()
    if turn.rank == 1:
        inputs = inputs + torch.autograd.grad(model(inputs).sum(), inputs)[0]
    return model(inputs).square().mean()


LOSSES = {
    "the same path": squares,
    "one skips a layer": along(lambda turn: (0, 2) if turn.rank == turn.step else (0, 1, 2)),
    "one skips all": along(lambda turn: () if turn.rank == 1 and turn.step else (0, 1, 2)),
    "each its own layer": along(lambda turn: ((turn.rank + turn.step) % 3,)),
    "opposite orders, and a layer twice": along(lambda turn: (2, 1, 1, 0) if turn.rank % 2 else (0, 1, 2)),
    "one has no tokens": lambda model, turn: model(turn.floats(3 * (turn.rank != 1), 7)).square().sum(),
    "one has no batch": lambda model, turn: [] if turn.rank == turn.step else squares(model, turn),
    "one has no backward": lambda model, turn: [squares(model, turn)][turn.rank == turn.step :],
    "a discarded forward": discarding,
    "two backwards in different orders": two_losses,
    "one graph twice": lambda model, turn: [squares(model, turn)] * (1 + turn.rank % 2),
    "autograd.grad on one": with_input_gradient,
    "blocks called by the script": lambda model, turn: model.blocks[turn.rank % 2](turn.floats(4, 7)).square().mean(),
}


@every_stage
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("loss", LOSSES)
def test_ranks_that_differ_match_plain_pytorch(four, loss, size, stage):
    case = mixture_case(size, loss=LOSSES[loss], steps=4, accumulation=2)
    assert_matches(four, case, stage, LATE)


def test_a_parameter_of_the_experts_that_no_rank_uses_is_left_alone(four):
    def build():
        (model := Mixture()).blocks[1].experts.spare = torch.nn.Parameter(torch.ones(4, 3))
        return model

    assert_matches(four, mixture_case(4, model=build, loss=LOSSES["each its own layer"], optimizer=adamw), 2, LATE)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_backward_for_some_inputs_leaves_the_other_experts_weights_alone_and_grad_refuses_them(two, stage):
    case = mixture_case(2, loss=LOSSES["one skips a layer"])

    def chosen(model):
        return [*model.head.parameters(), model.blocks[0].mix.weight, model.blocks[1].experts.up]

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        case.loss(engine, Turn(0, 0, rank)).backward(inputs=chosen(engine.module))
        gradients = [engine.full_tensor(f"blocks.1.experts.{name}", "gradient") for name in ("up", "down")]
        return gradients, refusal(torch.autograd.grad, squares(engine, Turn(0, 0, rank)), chosen(engine.module))

    ((up, down), message), model = two.run(run)[0], case.build()
    (case.loss(model, Turn(0, 0, 1)) / 2).backward()
    torch.testing.assert_close(up, model.blocks[1].experts.up.grad)
    assert down is None and "engine.full_tensor" in message


class WithSharedExpert(MixtureBlock):
    def forward(self, hidden):
        return self.mix(super().forward(hidden)).tanh()


@pytest.mark.parametrize("stage", [1, 3])
def test_a_rank_serves_from_inside_a_selective_recomputation(two, stage):
    def build():
        (model := Mixture()).blocks = torch.nn.ModuleList(WithSharedExpert(4) for _ in range(3))
        return model

    loss = along(lambda turn: (0, 1) if turn.rank and turn.step > 1 else (0, 1, 2))
    config = {"activation_checkpointing": {"keep": "matmuls"}}
    assert_matches(two, mixture_case(2, config, model=build, loss=loss, steps=4), stage, LATE)


@pytest.mark.parametrize("stage", [0, 2])
def test_the_script_can_checkpoint_the_whole_model_on_one_rank(two, stage):
    def loss(model, turn):
        inputs = turn.floats(4, 7).requires_grad_()
        if turn.rank:
            inputs = inputs + torch.autograd.grad(checkpoint(model, inputs, use_reentrant=False).sum(), inputs)[0]
        return model(inputs).square().mean()

    assert_matches(two, mixture_case(2, loss=loss), stage, LATE)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_frozen_reference_engine_runs_beside_the_trained_one(four, stage):
    case = mixture_case(2)

    def against(reference):
        def loss(model, turn):
            with torch.no_grad():
                target = reference(turn.floats(4, 7), (turn.rank % 3,))
            return (model(turn.floats(4, 7)) - target).square().mean()

        return case.but(loss=loss)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        return train_engine(engine, against(start_case(case.but(optimizer=None), 3, rank, LATE)))

    assert_same_weights(four.run(run)[0], train_plain(against(case.build()), 4))


TILED = {"tiling": {"mlp": True, "mlp_tile_size": 3}}


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("setting", ["recomputed", "tiled", "hybrid", "offloaded"])
@pytest.mark.parametrize("loss", ["one skips a layer", "one has no batch"])
def test_they_match_under_other_settings(four, tmp_path, loss, setting, stage):
    config = {
        "recomputed": RECOMPUTED,
        "tiled": TILED,
        "hybrid": {"zero_optimization": {"shard_size": 2}},
        "offloaded": offloading("cpu", "nvme", tmp_path),
    }[setting]

    def longer(model, turn):
        return LOSSES[loss](lambda hidden, *path: model(hidden.repeat(2, 1), *path), turn)

    assert_matches(four, mixture_case(2, config, loss=longer, optimizer=adamw, steps=4), stage, LATE)


@every_stage
@pytest.mark.parametrize("config", [{}, TILED], ids=["whole", "tiled"])
def test_a_plain_backward_that_begins_in_the_experts_matches(two, config, stage):
    def loss(model, turn):
        return model.blocks[turn.rank](turn.floats(9, 7)).square().mean()

    case = mixture_case(2, config, loss=loss, accumulation=2)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        for turn in (Turn(step, micro, rank) for step in range(case.steps) for micro in range(2)):
            loss(engine, turn).backward()
            engine.step()
        return weights_of(engine.module, engine.full_state_dict())

    assert_same_weights(two.run(run)[0], train_plain(case, 2))


@every_stage
def test_one_rank_alone_can_evaluate_while_the_others_wait_at_a_barrier(four, stage):
    case, inputs = mixture_case(2), Turn(0, 0, 0).floats(5, 7)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        with torch.inference_mode():
            output = engine(inputs).cpu().clone() if rank == 3 else None
        dist.barrier()
        return output, train_engine(engine, case)

    output, weights = four.run(run)[3]
    torch.testing.assert_close(output, case.build()(inputs).detach().cpu())
    assert_same_weights(weights, train_plain(case, 4))


@every_stage
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_error_between_the_layers_reaches_all_ranks_and_they_can_go_on(four, where, stage):
    case = mixture_case(2)

    def fail(*_):
        raise ValueError("a bad sample")

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        train_engine(engine, case, range(2))
        mix = engine.module.blocks[1].mix
        register = mix.register_forward_hook if where == "forward" else mix.register_full_backward_hook
        with register(fail if rank == 1 else lambda *_: None), pytest.raises((ValueError, RankError)) as caught:
            engine.backward(squares(engine, Turn(2, 0, rank)))
        engine.zero_grad()
        return str(caught.value), train_engine(engine, case, [2])

    messages, weights = zip(*four.run(run), strict=True)
    assert all("a bad sample" in message for message in messages) and "Rank 1" in messages[2]
    assert_same_weights(weights[0], train_plain(case, 4))


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("how", ["raises", "dies"])
def test_a_rank_that_fails_inside_its_experts_is_named_by_all(four, how, stage):
    case = mixture_case(4)

    def fail(*_):
        if how == "dies":
            os._exit(1)
        raise ValueError("a bad kernel")

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        train_engine(engine, case, range(2))
        if rank == 2:
            for block in engine.module.blocks:
                block.experts.norm.register_forward_hook(fail)
        train_engine(engine, case, [2])

    results = four.attempt(run)
    assert all(isinstance(each, Raised) and each.type != "Hang" for each in results)
    for other in (results[rank] for rank in (0, 1, 3)):
        assert other.type == "RankError" and "ank 2" in other.message
        assert how == "dies" or "a bad kernel" in other.message


@pytest.mark.parametrize("stage", [0, 3])
def test_zero_grad_on_one_rank_is_refused_since_its_experts_have_the_others_gradients(two, stage):
    case = mixture_case(2, accumulation=2)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        engine.backward(squares(engine, Turn(0, 0, rank)))
        engine.step()
        if rank:
            engine.zero_grad()
        engine.set_gradient_accumulation_boundary(True)
        return refusal(engine.step)

    assert all("differ in where they called zero_grad()" in message for message in two.run(run))


def test_a_broken_promise_of_one_path_is_an_error(two):
    case = mixture_case(2, {"communication": {"exchange_intents": False}}, loss=LOSSES["each its own layer"])
    results = two.attempt(lambda rank: train_engine(start_case(case, 1, rank, LATE), case))
    assert any("need communication.exchange_intents" in each.message for each in results)
