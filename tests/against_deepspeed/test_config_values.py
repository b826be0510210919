"""The configs that tests/config calls DeepSpeed's are read by the installed one, and optimizers start out alike."""

import copy
import inspect

import deepspeed
import pytest
import torch
from deepspeed.ops import adagrad, adam, lamb, lion
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.config import DeepSpeedConfig
from deepspeed.runtime.zero.muon.muon_optimizer import MuonWithAuxAdam

from tests.config.test_idle_keys import IDLE, NAMED, OLDER
from tests.optim.test_optimizers import built
from zerofit.config.optimizers import OptimizerConfig, SchedulerConfig

CONFIGS = {name: case[0] for name, case in (IDLE | OLDER).items()} | NAMED


@pytest.mark.parametrize("name", [name for name in CONFIGS if "use_gds" not in name])  # that needs a GPU
def test_deepspeed_accepts_it(name):
    assert DeepSpeedConfig({"train_batch_size": 2} | copy.deepcopy(CONFIGS[name])).train_batch_size == 2


@pytest.mark.parametrize(
    ("name", "cls"),
    [
        ("Adam", adam.FusedAdam),
        ("Adam", adam.DeepSpeedCPUAdam),
        ("Lamb", lamb.FusedLamb),
        ("Lion", lion.FusedLion),
        ("Lion", lion.DeepSpeedCPULion),
        ("Adagrad", adagrad.DeepSpeedCPUAdagrad),
        *((name, getattr(lr_schedules, name)) for name in lr_schedules.VALID_LR_SCHEDULES),
    ],
)
def test_defaults_are_those_of_deepspeeds_class(name, cls):
    ours = (OptimizerConfig.TYPES | SchedulerConfig.TYPES)[name].model_construct().settings()
    theirs = {key: each.default for key, each in inspect.signature(cls).parameters.items() if key in ours}
    theirs = {key: default for key, default in theirs.items() if default is not inspect.Parameter.empty}
    assert theirs and {key: ours[key] for key in theirs} == theirs


@pytest.mark.parametrize("decoupled", [True, False])
def test_torch_adams_defaults_are_those_of_the_class_that_deepspeed_takes(decoupled):
    cls, _ = deepspeed.DeepSpeedEngine.get_optimizer_configuration(None, {"torch_adam": True}, decoupled)
    ours = built("Adam", torch_adam=True, adam_w_mode=decoupled)
    assert type(ours) is cls and ours.defaults | {"fused": None} == cls(torch.nn.Linear(1, 1).parameters()).defaults


def test_the_params_in_the_migration_guide_give_deepspeeds_muon():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    halves = [{"params": [model[0].weight], "use_muon": True}, {"params": [model[0].bias], "use_muon": False}]
    optimizer = built("Muon", model, muon_lr=0.02, adam_lr=3e-4, betas=(0.9, 0.95), eps=1e-10)
    for ours, theirs in zip(optimizer.param_groups, MuonWithAuxAdam(halves).param_groups, strict=True):
        keys = set(theirs) - {"params", "use_muon", "ns_method"}
        assert {key: ours[key] for key in keys} == {key: theirs[key] for key in keys}
