"""Each stage holds only its own weights, and checkpoints, exports and `fit` see the whole model."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import zerofit
from tests.integrations.kit import on_meta, refusal, tensors_in
from tests.optim.test_methods import Averaging
from tests.support.language_models import language_model, with_lora
from tests.support.mixtures import family_case
from tests.support.models import Stack, TiedLanguageModel, next_token_loss
from tests.support.parity import (
    Case,
    adamw,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.pipelines import every_schedule, model_case, staged, unstaged
from tests.support.ranks import DEVICE, start
from tests.support.sampling import slow
from tests.support.transports import LATE
from zerofit.compat import deepspeed
from zerofit.integrations.hugging_face.stored_values import StoredValues
from zerofit.training import LayerFreezing, MovingAverage, evaluate

TIED = Case(TiedLanguageModel, next_token_loss, adamw)
TENSOR = {"tensor_parallel": {"size": 2}}


def whole_state(engine):
    return engine.full_state_dict(), engine.optimizer.state_dict()["state"]


@every_stage
def test_a_rank_holds_its_own_stage_as_planned(four, stage):
    case = staged(model_case("llama", hidden_size=64, intermediate_size=128, vocab_size=512), 4).but(optimizer=adamw)

    def run(rank):
        train_engine(engine := start_case(case, stage, rank, LATE), case, [0])
        rows = (row for row in engine.memory_report().rows if row.kind != "pool" or DEVICE == "cpu")
        return {row.kind: (row.planned, row.measured) for row in rows}

    reports, size = four.run(run), sum(parameter.nbytes for parameter in case.build().parameters())
    assert sum(report["weights"][1] for report in reports) == pytest.approx(size, rel=0.01)
    for planned, measured in (each for report in reports for each in report.values()):
        assert measured == pytest.approx(planned, rel=0.01)


LAYOUTS = {
    "none": (unstaged, 3),
    "2": (lambda case: staged(case, 2), 1),
    "2 interleaved": (lambda case: staged(case, 2, "interleaved"), 3),
    "2 and tensor": (lambda case: staged(case, 2, config=TENSOR), 2),
    "4": (lambda case: staged(case, 4, "zero_bubble"), 0),
}


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [("2", "4"), ("4", "none"), ("none", "2 interleaved"), ("2 and tensor", "2"), ("2 interleaved", "2 and tensor")],
)
def test_a_checkpoint_loads_with_other_stages(four, tmp_path, saved, loaded):
    case = model_case("llama", 4, tie_word_embeddings=True).but(optimizer=adamw, accumulation=5)

    def run(rank):
        engine = start_case(first := LAYOUTS[saved][0](case), LAYOUTS[saved][1], rank, LATE)
        train_engine(engine, first, [0])
        engine.save_checkpoint(tmp_path)
        before = whole_state(engine)
        engine.destroy()
        engine = start_case(second := LAYOUTS[loaded][0](case), LAYOUTS[loaded][1], rank + 7, LATE)
        engine.load_checkpoint(tmp_path)
        assert_same_bits(whole_state(engine), before)
        return train_engine(engine, second, [1]), engine.data_parallel_size, before

    weights, pipelines, (state, moments) = four.run(run)[-1]

    def resumed(parameters):
        optimizer = adamw(parameters)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": moments})
        return optimizer

    def model():
        (plain := case.model()).load_state_dict(state)
        return plain

    next_step = case.but(model=model, optimizer=resumed, steps=1, clip=0.5 * (loaded != "none"))
    next_step = next_step.but(loss=lambda model, turn: case.loss(model, type(turn)(1, turn.micro, turn.rank)))
    assert_same_weights(weights, train_plain(next_step, pipelines))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_resumed_run_with_dropout_has_the_same_bits(four, tmp_path, stage):
    case = staged(model_case("gpt2", 4, resid_pdrop=0.2, embd_pdrop=0.2).but(optimizer=adamw, steps=3))

    def run(rank):
        train_engine(engine := start_case(case, stage, rank, LATE), case, [0])
        engine.save_checkpoint(tmp_path)
        expected = train_engine(engine, case, [1, 2])
        engine.destroy()
        (engine := start_case(case, stage, rank + 7, LATE)).load_checkpoint(tmp_path)
        assert_same_bits(train_engine(engine, case, [1, 2]), expected)

    four.run(run)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_each_stage_reads_only_its_weights_and_the_export_is_the_hubs_file(four, tmp_path, kind, stage):
    case = model_case("llama", 4) if kind == "llama" else family_case(kind, 2, num_hidden_layers=4)
    (model := case.build()).save_pretrained(hub := tmp_path / "hub")
    model_class, stored = type(model), tensors_in(hub)

    def run(_rank):
        skeleton, config = on_meta(model_class, hub), staged(case).config | {"zero_optimization": {"stage": stage}}
        names = {parameter: name for name, parameter in skeleton.named_parameters()}
        with mock.patch.object(StoredValues, "read", autospec=True, side_effect=StoredValues.read) as read:
            engine = start(skeleton, config, weights=hub)
        engine.export(tmp_path / "export")
        assert_same_bits({name: each.cpu() for name, each in engine.full_weights()}, stored)
        return {names[tensor].split(".")[:3][-1] for call in read.call_args_list for tensor in call.args[1]} - {
            "weight"
        }

    assert four.run(run) == [{"0", "1"}, set(), {"2", "3"}, set()]
    assert_same_bits(tensors_in(tmp_path / "export"), stored)


@pytest.mark.parametrize("made_in", ["meta", *slow("zero.Init")])
def test_the_first_weights_do_not_depend_on_the_stages(four, request, made_in):
    if made_in == "zero.Init":  # it keeps its connections, and so their transport, until the process ends
        request.addfinalizer(four.close)

    def run(rank):
        states = []
        for stages in (1, 2, 4):
            torch.manual_seed(rank)
            with torch.device("meta") if made_in == "meta" else deepspeed.zero.Init():
                model = language_model(num_hidden_layers=4)
            engine = start(model, {"pipeline": {"stages": stages}, "zero_optimization": {"stage": 3}})
            states.append(engine.full_state_dict())
            engine.destroy()
        return states

    without, *others = four.run(run)[-1]
    assert_same_bits(others, [without] * 2)


@pytest.mark.slow
def test_an_adapter_is_saved_without_its_base_and_exported_merged(four, two, tmp_path):
    case = staged(model_case("llama").but(model=lambda: with_lora(language_model(num_hidden_layers=4))))

    def save(rank):
        train_engine(engine := start_case(case, 3, rank, LATE), case)
        engine.save_checkpoint(tmp_path / "run", exclude_frozen_parameters=True)
        engine.export(tmp_path / "staged", merge_adapters=True)

    def load(rank):
        (engine := start_case(unstaged(case), 1, rank, LATE)).load_checkpoint(tmp_path / "run")
        engine.export(tmp_path / "whole", merge_adapters=True)

    four.run(save), two.run(load)
    assert_same_bits(tensors_in(tmp_path / "staged"), tensors_in(tmp_path / "whole"))


@pytest.mark.parametrize("stage", [1, 3])
def test_an_optimizers_own_method_reaches_all_stages(four, two, stage):
    def run(case, rank):
        train_engine(engine := start_case(case, stage, rank, LATE), case, [0, 1])
        engine.optimizer.swap(True)
        swapped = engine.full_state_dict()
        engine.optimizer.swap(False)
        return swapped, train_engine(engine, case, [2])

    case = staged(TIED.but(optimizer=Averaging))
    assert_same_weights(four.run(functools.partial(run, case))[-1], two.run(functools.partial(run, unstaged(case)))[0])


@pytest.mark.slow
def test_muons_state_of_another_stages_experts_can_be_read(four, two):
    def run(case, rank):
        train_engine(engine := start_case(case, 3, rank, LATE), case, [0])
        return engine.optimizer.state_dict()["state"]

    case = staged(family_case("mixtral", 2, {"optimizer": {"type": "Muon"}}, num_hidden_layers=4))
    assert_same_weights(four.run(functools.partial(run, case))[0], two.run(functools.partial(run, unstaged(case)))[0])


def test_a_stage_that_trains_nothing_sees_the_gradients_of_the_others(two, one):
    def model():
        (stack := Stack()).first.requires_grad_(False)
        stack.blocks[:2].requires_grad_(False)
        return stack

    def run(case, rank):
        engine = start_case(case, 1, rank, LATE)
        engine.add_step_observer(lambda _: torch.nn.utils.clip_grad_norm_(engine.parameters(), 0.1), before=True)
        return train_engine(engine, case)

    case = staged(Case(model), cuts=[2])
    assert_same_weights(two.run(functools.partial(run, case))[0], one.run(functools.partial(run, unstaged(case)))[0])


def test_a_view_from_before_the_start_of_another_stages_weight_is_not_left_stale(two):
    def run(rank):
        views = (model := Stack().to(DEVICE)).state_dict()
        engine = start(model, {"pipeline": {"stages": 2}, "gradient_accumulation_steps": 2}, optimizer=adamw)
        engine.train_batch(torch.ones(2, 7), lambda engine, x: engine(x).mean())
        return refusal(views[f"blocks.{3 - 3 * rank}.up.weight"].clone)

    assert all("lies in pipeline stage" in error for error in two.run(run))


@every_stage
def test_any_rank_reads_and_writes_any_stages_tensors_and_hooks_see_them_all(four, two, stage):
    def run(case, rank):
        engine, seen = start_case(case, stage, rank, LATE), []
        names, tied = ["embedding.weight", "blocks.0.up.bias", "blocks.2.down.weight"], engine.module.head.weight

        def before_step(_engine):
            torch.nn.utils.clip_grad_norm_(engine.module.parameters(), 0.1)
            seen.extend([tied.grad.clone(), *(engine.full_tensor(name, "gradient") for name in names)])

        def halve(*_):
            for parameter in engine.module.parameters():
                parameter.data.mul_(0.5)

        engine.add_step_observer(before_step, before=True)
        engine.optimizer.register_step_post_hook(halve)
        train_engine(engine, case, [0])
        for name, kind in ((name, kind) for name in names for kind in ("weight", "exp_avg", "step")):
            seen.append(engine.full_tensor(name, kind))
            engine.set_full_tensor(name, kind, seen[-1] + 1)
        engine.optimizer.load_state_dict(engine.optimizer.state_dict())
        engine.add_companion("copy"), engine.offload_states(), engine.reload_states()
        return [each.cpu() for each in seen], train_engine(engine, case, [1])

    expected = two.run(functools.partial(run, unstaged(staged(TIED))))[0]
    for found in four.run(functools.partial(run, staged(TIED))):
        assert_same_weights(found, expected)


def test_a_write_to_a_tied_weight_in_one_stage_reaches_the_other(four):
    def run(rank):
        engine = start_case(staged(TIED), 1, rank, LATE)
        if rank == 3:
            torch.nn.init.constant_(engine.module.head.weight, 0.25)
        engine.full_state_dict()
        return engine.module.embedding.weight.unique().tolist()

    assert four.run(run) == [[0.25]] * 4


@every_schedule
@pytest.mark.parametrize("stage", [1, 3])
def test_fit_with_methods_and_short_last_batches_gives_what_it_gives_without_a_pipeline(four, two, stage, schedule):
    generator = torch.Generator().manual_seed(0)
    data = TensorDataset(*(torch.randn(25, width, generator=generator, device="cpu") for width in (7, 3)))
    batches = {"train_micro_batch_size_per_gpu": 2, "monitor": {"every_steps": 1}, "flops_profiler": {"enabled": True}}
    case = staged(Case(), 2, schedule, batches)

    def loss_fn(engine, batch):
        return F.mse_loss(engine(batch[0]), batch[1])

    def metrics(engine, batch):
        output = engine(batch[0])
        return {"mean": batch[1].mean(), "loss": F.mse_loss(output, batch[1]), "up": (output > 0).float().mean().item()}

    def run(case, rank):
        engine, callbacks = start_case(case, stage, rank, LATE), [MovingAverage(0.5), LayerFreezing(0.2)]
        options = {"eval_dataset": data, "eval_fn": metrics, "eval_every": 4, "callbacks": callbacks, "progress": False}
        evaluations = zerofit.fit(engine, data, loss_fn, epochs=2, **options).evaluations
        record = engine.monitor.latest
        samples = record["samples_per_second"] * record["time/step"]
        return engine.full_state_dict(), evaluations, evaluate(engine, data, loss_fn), samples

    expected = two.run(functools.partial(run, unstaged(case)))[0]
    for weights, evaluations, loss, samples in four.run(functools.partial(run, case)):
        assert_same_weights((weights, evaluations, loss), expected[:3])
        assert samples == pytest.approx(1, rel=0.9)


def test_the_loader_gives_whole_shares_since_only_train_batch_can_run(four):
    case = staged(Case(), 2, "1f1b", {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 3})

    def run(rank):
        return len(next(iter(start_case(case, 1, rank, LATE).dataloader(torch.zeros(24, 7, device="cpu")))))

    assert four.run(run) == [6] * 4
