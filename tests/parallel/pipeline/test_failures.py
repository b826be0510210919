"""Settings and calls that a pipeline refuses, and what becomes of an error or a death in one stage."""

import os
import signal
import time

import pytest
import torch
from torch import nn

from tests.integrations.kit import refusal
from tests.support.models import Stack
from tests.support.parity import (
    Case,
    assert_same_weights,
    every_stage,
    loss_fn_of,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.pipelines import every_schedule, model_case, staged
from tests.support.ranks import start
from tests.support.transports import LATE
from zerofit import ConfigError, RankError
from zerofit.compat import deepspeed
from zerofit.config import load_config
from zerofit.training import SelectiveBackprop, fit

SGD = {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}


def mean_output(engine, x):
    return engine(x).mean()


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"pipeline": {"stages": 2, "schedule": "gpipe"}}, "zero_bubble"),
        ({"pipeline": {"schedule": "interleaved"}}, "pipeline.stages.*do nothing without"),
        ({"pipeline": {"stages": 2, "virtual_stages": 2}}, '"interleaved" needs 2 or more'),
        ({"pipeline": {"stages": 2, "schedule": "interleaved", "cuts": [2]}}, "4 virtual stages need 3"),
        ({"pipeline": {"stages": 2, "schedule": "zero_bubble"}, "compile": True}, "A compiled block"),
        ({"pipeline": {"stages": 2}, "communication": {"exchange_intents": False}}, "A pipeline needs it"),
        ({"pipeline": {"stages": 2}, "train_batch_size": 8, "train_micro_batch_size_per_gpu": "auto"}, '"auto" cannot'),
    ],
)
def test_keys_that_disagree_are_named(settings, text):
    with pytest.raises(ConfigError, match=text):
        load_config(settings)


@pytest.mark.parametrize(
    ("section", "notice"),
    [({"stages": "auto", "partition": "best"}, "there is no pipeline"), ({"stages": 1, "cuts": [3]}, "pipeline.cuts")],
)
def test_a_section_that_makes_no_pipeline_says_so(section, notice):
    config = load_config({"pipeline": section})
    assert notice in " ".join(config.notices()) and config.ranks_per_batch == 1 and not config.keys_to_fill()


class Coupling(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        gradients = {p: p.grad for p in self.param_groups[0]["params"] if p.grad is not None}
        for parameter, gradient in gradients.items():
            parameter.data -= gradient / sum(each.norm() for each in gradients.values())


def with_max_norm():
    (stack := Stack()).first = nn.Embedding(5, 7, max_norm=1)
    return stack


@pytest.mark.parametrize(
    ("model", "section", "more", "text"),
    [
        (Stack, {"stages": 3}, {}, "pipeline.stages (3) does not divide the 2 ranks"),
        (Stack, {}, {"tensor_parallel": {"size": 2}}, "does not divide the 1 ranks of a pipeline stage"),
        (lambda: Stack(depth=1), {}, {}, "needs 2 blocks, and Stack has 1 (blocks.0)"),
        (lambda: nn.Linear(7, 7), {}, {}, "needs 2 blocks, and Linear has 0"),
        (Stack, {"schedule": "interleaved", "virtual_stages": 3}, {}, "with 3 virtual stages each, needs 6 blocks"),
        (Stack, {}, {"gradient_accumulation_steps": 1}, "needs at least 2 micro-batches in a step"),
        (Stack, {"cuts": [4]}, {}, "pipeline.cuts has 4. Give blocks in rising order, by number from 1 to 3"),
        (Stack, {"cuts": ["layers.2"]}, {}, "by name from blocks.1 to blocks.3"),
        (Stack, {"replicated": "blocks.0"}, {}, "matches no weight outside the blocks"),
        (with_max_norm, {}, {}, "first has max_norm"),
        (Stack, {}, {"optimizer": None}, "Coupling may couple its tensors"),
    ],
)
def test_what_cannot_be_cut_is_refused_while_the_model_is_whole(two, model, section, more, text):
    def run(_rank):
        config, module = SGD | more | {"pipeline": {"stages": 2} | section}, model()
        error = refusal(start, module, config, optimizer=None if config["optimizer"] else Coupling)
        return error, all(parameter.isfinite().all() for parameter in module.parameters())

    for error, is_whole in two.run(run):
        assert text in error and is_whole


def test_calls_that_need_the_whole_model_at_once_are_refused_with_the_way_out(two):
    def run(_rank):
        engine, x = (
            start(Stack(), SGD | {"pipeline": {"stages": 2}, "train_micro_batch_size_per_gpu": 2}),
            torch.ones(4, 7),
        )
        loss = torch.ones((), requires_grad=True)
        for call in (lambda: engine(x), lambda: engine.module(x), lambda: engine.backward(loss), engine.step):
            assert "use train_batch(batch, loss_fn)" in refusal(call)
        assert "For Trainer" in refusal(deepspeed.initialize, model=Stack(), config={"pipeline": {"stages": 2}})
        assert "engine.export()" in refusal(engine.module.state_dict)
        assert "engine.full_tensor()" in refusal(lambda: engine.gathered().__enter__())
        assert "needs at least 2 micro-batches" in refusal(engine.train_batch, x[:2], mean_output)
        assert "Ranks 0 and 1 are stages of one" in refusal(engine.train_batch, x * engine.rank, mean_output)
        selecting = {"steps": 1, "callbacks": [SelectiveBackprop(mean_output)], "progress": False}
        assert "without a pipeline" in refusal(fit, engine, x, mean_output, **selecting)
        engine.train_batch(x, mean_output)
        return engine.global_steps

    assert two.run(run) == [1, 1]


def fail_once(engine, block, where, failure):
    """In that block's second forward or backward."""
    calls = iter([False, True])

    def maybe_fail(*_):
        if next(calls, False):
            failure()

    layer = engine.module.blocks[block].norm
    layer.register_forward_hook(maybe_fail) if where == "forward" else layer.weight.register_hook(maybe_fail)


@every_stage
@every_schedule
@pytest.mark.parametrize("where", ["forward", "backward"])
@pytest.mark.parametrize("culprit", [1, 2])
def test_an_error_names_its_stage_on_all_ranks_and_they_can_go_on(four, culprit, where, schedule, stage):
    case = staged(Case(), 2, schedule)

    def run(rank):
        engine = start_case(case, stage, rank, LATE)
        if rank == culprit:
            fail_once(engine, 3 * (rank // 2), where, lambda: 1 / 0)
        text = rf"Rank {culprit} \(pipeline stage {culprit // 2}\) failed with ZeroDivisionError"
        with pytest.raises(ZeroDivisionError) if rank == culprit else pytest.raises(RankError, match=text):
            engine.train_batch(torch.arange(3), loss_fn_of(case, 7))
        return train_engine(engine, case)

    assert_same_weights(four.run(run)[0], train_plain(case, 2))


@pytest.mark.parametrize(("where", "stage"), [("forward", 1), pytest.param("backward", 3, marks=pytest.mark.slow)])
def test_a_death_ends_all_stages_well_before_the_deadline_and_names_its_own(four, new_ranks, where, stage):
    case = staged(Case(), 4)

    def run(rank):
        engine, began = start_case(case, stage, rank, "pairwise" if stage == 1 else LATE), time.monotonic()
        if rank == 2:
            fail_once(engine, 2, where, lambda: os.kill(os.getpid(), signal.SIGKILL))
        return refusal(train_engine, engine, case), time.monotonic() - began

    results = four.attempt(run)
    assert results.pop(2).type == "Died"
    for error, seconds in results:
        assert "Rank 2 (pipeline stage 2) is gone" in error and seconds < 30


@pytest.mark.slow
def test_under_tensor_parallelism_an_error_ends_the_engine_and_names_its_stage(four):
    case = staged(model_case("llama", 4), config={"tensor_parallel": {"size": 2}})

    def run(rank):
        engine = start_case(case, 1, rank, LATE)
        if rank == 3:
            engine.module.model.layers[3].mlp.register_forward_pre_hook(lambda *_: 1 / 0)
        train_engine(engine, case)

    *others, own = four.attempt(run)
    assert own.type == "ZeroDivisionError"
    assert all("Rank 3 (pipeline stage 1) stopped after this error: ZeroDiv" in each.message for each in others)
