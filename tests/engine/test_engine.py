import io
from contextlib import redirect_stdout

import pytest
import torch
import torch.nn.functional as F

import zerofit
from tests.support.models import VOCABULARY, TiedLanguageModel, Weights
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
from tests.support.ranks import start
from tests.support.transports import TRANSPORTS

PLAIN_SGD = {"optimizer": {"type": "SGD", "params": {"lr": 1}}, "gradient_clipping": 0}


def test_counters_and_sizes_have_deepspeeds_meanings(two):
    def run(rank):
        engine = start(Weights(w=4), {**PLAIN_SGD, "train_batch_size": 24, "train_micro_batch_size_per_gpu": 4})
        assert (engine.rank, engine.world_size, engine.data_parallel_rank, engine.data_parallel_size) == (rank, 2) * 2
        assert (engine.train_batch_size(), engine.gradient_accumulation_steps()) == (24, 3)
        assert engine.get_global_grad_norm() is None and engine.w is engine.module.w
        seen = []
        for _ in range(6):
            engine.backward(engine(w=3.0))
            boundary = engine.is_gradient_accumulation_boundary()
            engine.step()
            seen.append((boundary, engine.global_steps, engine.w[0].item()))
        assert seen == [(False, 0, 1), (False, 0, 1), (True, 1, -2), (False, 1, -2), (False, 1, -2), (True, 2, -5)]
        assert engine.get_global_grad_norm() == pytest.approx(6)

    two.run(run)


@every_stage
def test_norm_is_reported_before_clipping_which_defaults_to_1(two, stage):
    def run(rank):
        engine = start(Weights(w=100), {"optimizer": PLAIN_SGD["optimizer"], "zero_optimization": {"stage": stage}})
        engine.backward(engine(w=2.0 + 2 * rank))
        engine.step()
        assert engine.get_global_grad_norm() == pytest.approx(30)
        assert engine.full_state_dict()["w"].tolist() == pytest.approx([0.9] * 100)

    two.run(run)


@every_stage
def test_user_can_set_the_boundary_skip_the_scaling_and_drop_gradients(two, stage):
    def run(rank):
        config = {**PLAIN_SGD, "gradient_accumulation_steps": 8, "zero_optimization": {"stage": stage}}
        engine = start(Weights(w=100), config)
        engine.backward(engine(w=100.0))
        engine.zero_grad()
        for boundary in (False, True):
            engine.set_gradient_accumulation_boundary(boundary)
            engine.backward(engine(w=1.0), scale_wrt_gas=False)
        engine.step()
        assert engine.full_state_dict()["w"].tolist() == [-1] * 100

    two.run(run)


@pytest.mark.parametrize("given_as", ["instances", "factories"])
def test_own_optimizer_and_scheduler_beat_the_configs(two, given_as):
    def run(rank):
        model = Weights(w=1)
        optimizer = lambda parameters: torch.optim.SGD(parameters, lr=4)  # noqa: E731
        scheduler = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)  # noqa: E731
        if given_as == "instances":
            scheduler = scheduler(optimizer := optimizer(model.parameters()))
        config = {**PLAIN_SGD, "scheduler": {"type": "WarmupLR"}, "zero_optimization": {"stage": 3}}
        engine = start(model, config, optimizer=optimizer, lr_scheduler=scheduler)
        for _ in range(3):
            engine.backward(engine(w=1.0))
            engine.step()
        assert engine.full_state_dict()["w"].item() == 1 - 4 - 2 - 1

    two.run(run)


def test_steps_per_print_prints_on_rank_0(two):
    def run(rank):
        engine = start(Weights(w=4), {**PLAIN_SGD, "steps_per_print": 2})
        with redirect_stdout(io.StringIO()) as printed:
            for _ in range(3):
                engine.backward(engine(w=1.0))
                engine.step()
        return printed.getvalue()

    assert two.run(run) == ["step 2: loss 0.0000, lr 1, gradient norm 2\n", ""]


def masked_loss(model, batch):
    logits = model(batch["tokens"]).flatten(0, 1)
    return F.cross_entropy(logits, batch["labels"].flatten()), (batch["labels"] >= 0).sum()


@every_stage
@pytest.mark.parametrize("micro", [1, 2, 8])
@pytest.mark.parametrize("by_tokens", [True, False])
def test_train_batch_gives_the_global_batchs_update_however_it_is_split(three, transport, stage, micro, by_tokens):
    case = Case(TiedLanguageModel, clip=0.25, config={"train_micro_batch_size_per_gpu": micro})
    shares = [slice(0, 5), slice(5, 8), slice(8, 8)]

    def batch(share=slice(None)):
        tokens, labels = Turn(0, 0, 0).tokens(VOCABULARY, 2, 8, 8)
        if by_tokens:
            labels = labels.masked_fill(torch.ones_like(labels).triu().bool(), -100)  # the first sample has none
        return {"tokens": tokens[share], "labels": labels[share]}

    def run(rank):
        engine = start_case(case, stage, rank, transport)
        loss_fn = masked_loss if by_tokens else lambda *arguments: masked_loss(*arguments)[0]
        losses = [engine.train_batch(batch(shares[rank]), loss_fn) for _ in range(2)]
        return losses, weights_of(engine.module, engine.full_state_dict())

    whole = case.but(loss=lambda model, turn: masked_loss(model, batch())[0], steps=2)
    for losses, weights in three.run(run):
        assert losses[0] == pytest.approx(whole.loss(case.build(), None).item(), rel=1e-5)
        assert_same_weights(weights, train_plain(whole, 1))


@every_stage
def test_engine_without_an_optimizer_evaluates(two, stage):
    def run(rank):
        engine = start(Case().build(), {"zero_optimization": {"stage": stage}})
        with torch.inference_mode():
            assert squares(engine, Turn(0, 0, rank)) == squares(Case().build(), Turn(0, 0, rank))
        assert {row.kind for row in engine.memory_report().rows if row.measured} <= {"weights", "pool"}
        with pytest.raises(zerofit.ZerofitError, match="no optimizer"):
            engine.backward(squares(engine, Turn(0, 0, rank)))

    two.run(run)


@every_stage
def test_destroyed_engine_says_so(two, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, TRANSPORTS[0])
        with pytest.raises(zerofit.ZerofitError, match="belongs to another engine"):
            start(engine.module, {})
        trained = train_engine(engine, Case())
        engine.destroy()
        with pytest.raises(zerofit.ZerofitError, match="has been destroyed"):
            squares(engine, Turn(0, 0, 0))
        if stage < 3:
            assert_same_bits(weights_of(engine.module, engine.module.state_dict()), trained)
        else:
            with pytest.raises(
                zerofit.ZerofitError, match=r"first.weight was sharded by an engine that has been destroyed"
            ):
                engine.module.state_dict()

    two.run(run)
