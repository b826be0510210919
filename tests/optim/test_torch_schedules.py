"""torch's schedulers, named in the config. The oracle is the same class, used directly."""

import inspect
import json

import pytest
import torch
from torch.optim import lr_scheduler

from tests.support.parity import adamw, train_engine
from tests.support.saved_runs import SMALL, collect_warnings, started
from zerofit import ConfigError
from zerofit.config.optimizers import SchedulerConfig

EXAMPLES = {
    "ConstantLR": {"total_iters": 4},
    "CosineAnnealingLR": {"T_max": 5, "eta_min": 0.001},
    "CosineAnnealingWarmRestarts": {"T_0": 2, "T_mult": 2},
    "CyclicLR": {"base_lr": 0.001, "max_lr": [0.02], "step_size_up": 2, "mode": "triangular2"},
    "ExponentialLR": {"gamma": 0.5},
    "LinearLR": {},
    "MultiStepLR": {"milestones": [1, 4]},
    "OneCycleLR": {"max_lr": 0.02, "epochs": 2, "steps_per_epoch": 4},
    "PolynomialLR": {"power": 2},
    "StepLR": {"step_size": 2},
}


def scheduled(kind, params):
    return SMALL.but(config={"scheduler": {"type": kind, "params": params}})


def options_of(optimizer):
    return json.dumps([(group["lr"], group["betas"]) for group in optimizer.param_groups])


def seen_in_torch(kind, params, steps):
    optimizer = adamw(torch.nn.Linear(1, 1).parameters())
    scheduler, seen = getattr(lr_scheduler, kind)(optimizer, **params), []
    for _ in range(steps):
        seen.append(options_of(optimizer))
        optimizer.step()
        scheduler.step()
    return seen


def seen_in(engine, steps):
    seen = []
    for step in steps:
        seen.append(options_of(engine.optimizer))
        train_engine(engine, SMALL, [step])
    return seen


def test_rates_and_betas_are_torchs_before_and_after_a_resume(one, tmp_path):
    def run(rank, kind):
        case = scheduled(kind, EXAMPLES[kind])
        seen = seen_in(first := started(rank, case, 3), range(3))
        first.save_checkpoint(tmp_path / kind)
        (second := started(rank, case, 0)).load_checkpoint(tmp_path / kind)
        assert isinstance(second.lr_scheduler, getattr(lr_scheduler, kind))
        return seen + seen_in(second, range(3, 7))

    (seen,) = one.run(lambda rank: {kind: run(rank, kind) for kind in EXAMPLES})
    assert seen == {kind: seen_in_torch(kind, params, 7) for kind, params in EXAMPLES.items()}


def test_a_resumed_run_follows_its_own_config(two, tmp_path):
    def run(rank):
        seen_in(first := started(rank, scheduled("CosineAnnealingLR", {"T_max": 3})), range(3))
        first.save_checkpoint(tmp_path)
        (second := started(rank, scheduled("CosineAnnealingLR", {"T_max": 9}))).load_checkpoint(tmp_path)
        return seen_in(second, range(3, 6))

    assert two.run(run) == [seen_in_torch("CosineAnnealingLR", {"T_max": 9}, 6)[3:]] * 2


def test_a_plateau_is_the_users_to_step_and_its_count_resumes(one, tmp_path):
    def run(rank):
        warnings, case = collect_warnings(), scheduled("ReduceLROnPlateau", {"patience": 1, "factor": 0.5})
        train_engine(first := started(rank, case), case)
        for metric in (1.0, 2.0):
            first.lr_scheduler.step(metric)
        first.save_checkpoint(tmp_path)
        (second := started(rank, case)).load_checkpoint(tmp_path)
        rates = [second.optimizer.param_groups[0]["lr"]]
        second.lr_scheduler.step(2.0)
        return [*rates, second.optimizer.param_groups[0]["lr"]], warnings

    ((rates, warnings),) = one.run(run)
    assert rates == [0.01, 0.005] and any("engine.lr_scheduler.step(metric)" in text for text in warnings)


def test_what_torch_refuses_is_a_config_error(one):
    def run(rank):
        case = scheduled("OneCycleLR", EXAMPLES["OneCycleLR"]).but(optimizer=torch.optim.Adagrad)
        with pytest.raises(ConfigError, match=r"OneCycleLR refuses scheduler\.params: .*cycle_momentum"):
            started(rank, case)

    one.run(run)


def test_options_and_defaults_are_torchs():
    assert set(SchedulerConfig.TORCH_TYPES) == {*EXAMPLES, "ReduceLROnPlateau"}
    for name, section in SchedulerConfig.TORCH_TYPES.items():
        theirs = inspect.signature(getattr(lr_scheduler, name)).parameters
        assert set(theirs) <= {"optimizer", *section.spellings()}
        for key, default in section.model_construct().settings().items():
            assert default == (None if key in section.REQUIRED else theirs[key].default), (name, key)
