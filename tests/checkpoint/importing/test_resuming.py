"""Checkpoints that DeepSpeed wrote, imported and resumed. The oracle is an uninterrupted run in plain PyTorch."""

import argparse
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.checkpoint.importing import runs
from tests.checkpoint.importing.fixture_runs import IN_PLAIN_PYTORCH, MOMENTS, RUNS, TRAINER_SETTINGS, lora_run
from tests.checkpoint.importing.runs import FIXTURES, SAVED_AT, STEPS, two_groups
from tests.support.parity import assert_same_bits, assert_same_weights
from tests.support.sampling import needs
from tests.support.saved_runs import refusal
from zerofit.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore")


def uninterrupted(name, steps=STEPS):
    return runs.plain(IN_PLAIN_PYTORCH.get(name, RUNS[name]), steps)


@pytest.mark.parametrize(
    ("name", "size", "to_stage"),
    [
        ("stage-0", 2, 3),
        ("stage-1-sgd-legacy-files", 2, 2),
        ("stage-2", 2, 3),
        ("stage-2-offload", 1, 1),
        ("stage-3", 2, 0),
        ("stage-3-without-frozen", 2, 3),
    ],
)
def test_the_run_ends_as_one_that_never_stopped(ranks_of, imported, name, size, to_stage):
    folder = imported(name)
    actual, warnings = ranks_of(size).run(lambda _: runs.resume(RUNS[name], to_stage, folder))[0]
    assert_same_weights(actual, uninterrupted(name))
    assert not warnings


def test_the_resumed_run_saves_and_resumes_like_any_other(two, imported, tmp_path):
    folder, run = imported("stage-3"), RUNS["stage-3"]

    def resume_twice(_rank):
        (engine := runs.start_zerofit(run, 2)).load_checkpoint(folder)
        runs.train(engine, run, [SAVED_AT])
        engine.save_checkpoint(folder)
        return runs.resume(run, 3, folder)[0]

    assert_same_weights(two.run(resume_twice)[0], uninterrupted("stage-3"))


def test_a_config_resumes_from_it_with_no_code(one, imported):
    run = RUNS["stage-2"].but(config={"checkpoint": {"dir": str(imported("stage-2")), "auto_resume": True}})

    def resume(_rank):
        engine = runs.start_zerofit(run, 3)
        runs.train(engine, run, range(engine.global_steps, STEPS))
        return runs.tensors_of(engine.full_state_dict())

    assert_same_weights(one.run(resume)[0], uninterrupted("stage-2"))


def test_the_count_of_samples_goes_on_from_deepspeeds_at_another_batch_size(one, imported):
    folder, run = imported("stage-2"), RUNS["stage-2"].but(config={"train_batch_size": 5 * runs.BATCH})

    def resume(_rank):
        (engine := runs.start_zerofit(run, 3)).load_checkpoint(folder)
        runs.train(engine, run, [SAVED_AT])
        engine.save_checkpoint(folder)
        (engine := runs.start_zerofit(RUNS["stage-2"], 3)).load_checkpoint(folder)
        return engine.global_samples

    assert one.run(resume)[0] == (SAVED_AT + 5) * runs.BATCH


def test_fp16_gets_the_fp32_state_and_the_loss_scale_and_its_count(one, imported):
    folder, run = imported("stage-2-fp16"), RUNS["stage-2-fp16"]

    def load(_rank):
        (engine := runs.start_zerofit(run, 3)).load_checkpoint(folder)
        loaded, scales = runs.as_zerofit_reports(engine, MOMENTS), []
        for step in range(SAVED_AT, STEPS):
            runs.train(engine, run, [step])
            scales.append(engine.loss_scale)
        return loaded, scales

    ((loaded, scales),) = one.run(load)
    assert_same_bits(loaded, load_file(FIXTURES / "stage-2-fp16-expected.safetensors"))
    # Two overflows halved 64 once. One good step has followed, and the third doubles it.
    assert loaded["counters"].tolist() == [3, 2, 32] and scales == [32, 64, 64]


def test_each_rank_gets_its_client_state_and_keeps_its_random_state(two, imported):
    folder = imported("stage-3")

    def load(_rank):
        engine, before = runs.start_zerofit(RUNS["stage-3"], 3), torch.get_rng_state()
        _, client_state = engine.load_checkpoint(folder)
        return client_state, engine.module.label, torch.equal(before, torch.get_rng_state())

    for rank, (state, label, draws_as_before) in enumerate(two.run(load)):
        assert state.pop("history").tolist() == [[0, 1, 2], [3, 4, 5]] and state.pop("order").tolist() == [0, 1, 2, 3]
        arguments = argparse.Namespace(rate=0.5, folder=Path("runs/first"), phase="warm")
        assert state == {"rank": rank, "args": arguments, "seen": {1, 2}}
        assert label == runs.net(0).label != runs.net(1).label and draws_as_before


class OwnAdamW(torch.optim.AdamW):
    pass


def test_a_subclass_resumes_and_another_adam_is_told_that_the_saved_options_win(one, imported):
    folder, run = imported("stage-2"), RUNS["stage-2"]

    def resume(cls):
        other = run.but(optimizer=lambda model: cls(two_groups(model), lr=0.02, weight_decay=0.1, eps=1e-4))
        return runs.resume(other, 2, folder)

    for cls, warns in ((OwnAdamW, False), (torch.optim.Adam, True)):
        ((actual, warnings),) = one.run(lambda _, cls=cls: resume(cls))
        assert_same_weights(actual, uninterrupted("stage-2"))
        assert ["decoupled_weight_decay" in text for text in warnings] == [True] * warns


def test_groups_that_deepspeed_would_drop_are_passed_over(one, imported):
    def optimizer(model):
        groups = [{"params": []}, *two_groups(model)]
        return torch.optim.AdamW(groups, lr=0.02, weight_decay=0.1, eps=1e-4)

    folder, run = imported("stage-3"), RUNS["stage-3"].but(optimizer=optimizer)
    assert_same_weights(one.run(lambda _: runs.resume(run, 2, folder)[0])[0], uninterrupted("stage-3"))


def in_reverse(model):
    return torch.optim.AdamW(reversed(list(model.parameters())))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("stage-2", {"optimizer": runs.sgd}, "It has AdamW, and this engine SGD"),
        ("stage-1-sgd-legacy-files", {"optimizer": runs.adamw}, "It has SGD, and this engine AdamW"),
        ("stage-2", {"optimizer": lambda model: torch.optim.RAdam(two_groups(model))}, "and this engine RAdam"),
        ("stage-2", {"optimizer": runs.adamw_in_one_group}, "other parameter groups"),
        ("stage-2", {"scheduler": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)}, "is ExponentialLR"),
        ("stage-2-offload", {"scheduler": runs.halving}, "Its scheduler is WarmupLR"),
        ("stage-0", {"optimizer": in_reverse, "config": {}}, "in the order that they had"),
        ("stage-0", {"optimizer": runs.adamw, "config": {}}, "groups of [9] parameters"),
    ],
)
def test_an_optimizer_or_a_scheduler_that_does_not_fit_is_refused(one, imported, name, changes, message):
    folder, run = imported(name), RUNS[name].but(**changes)
    assert message in one.run(lambda _: refusal(runs.start_zerofit(run, 2).load_checkpoint, folder))[0]


def test_without_the_optimizer_the_weights_and_the_step_load(one, imported):
    folder = imported("stage-3", with_optimizer=False)

    def load(_rank):
        engine = runs.start_zerofit(RUNS["stage-3"], 3)
        message = refusal(engine.load_checkpoint, folder)
        engine.load_checkpoint(folder, load_optimizer_states=False, load_lr_scheduler_states=False)
        return message, engine.global_steps, runs.tensors_of(engine.full_state_dict())

    ((message, step, weights),) = one.run(load)
    assert "It has no optimizer" in message and step == SAVED_AT
    assert_same_weights(weights, uninterrupted("stage-3", SAVED_AT))


def command(capsys, *words):
    assert main(["checkpoint", *map(str, words)]) == 0
    return capsys.readouterr().out


def test_the_commands_verify_inspect_and_export_the_result(capsys, tmp_path):
    said = command(capsys, "import", FIXTURES / "stage-3", tmp_path / "new")
    assert "client_state['args'].phase (tests.checkpoint.importing.runs.Phase)" in said
    assert "is sound" in command(capsys, "verify", tmp_path / "new")
    rows = {line[:18].strip(): line[18:] for line in command(capsys, "inspect", tmp_path / "new").splitlines()}
    assert (rows["step"], rows["optimizer"], rows["frozen"]) == ("3", "AdamW", "30 values")
    command(capsys, "export", tmp_path / "new", tmp_path / "out")
    assert_same_weights(load_file(tmp_path / "out" / "model.safetensors"), uninterrupted("stage-3", SAVED_AT))


def test_an_export_without_frozen_weights_does_not_pass_for_a_whole_model(capsys, imported, tmp_path):
    assert "no frozen weights" in command(capsys, "export", imported("stage-3-without-frozen"), tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["trainable.safetensors"]


def test_an_export_of_a_trainers_adapter_is_the_one_that_peft_saved(capsys, imported, tmp_path):
    command(capsys, "export", imported("trainer-lora"), out := tmp_path / "out")
    theirs = FIXTURES / "trainer-lora"
    assert_same_bits(*(load_file(folder / "adapter_model.safetensors") for folder in (out, theirs)))
    ours, expected = (json.loads((folder / "adapter_config.json").read_text()) for folder in (out, theirs))
    assert ours == expected


@needs("peft", "0.22", "an older one saves every module whose name ends in norm, unlike the fixture")
def test_trainer_resumes_a_lora_run(aliased, imported, tmp_path):
    folder = str(imported("trainer-lora"))

    def both(_rank):
        return lora_run(tmp_path / "plain"), lora_run(tmp_path / "ours", TRAINER_SETTINGS, resume=folder)

    ((expected, actual),) = aliased(1).run(both)
    assert_same_weights(actual, expected)
