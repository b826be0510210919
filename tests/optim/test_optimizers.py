import inspect
import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch import optim

from tests.support.parity import (
    Case,
    Turn,
    assert_matches,
    assert_same_weights,
    every_stage,
    squares,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task
from tests.support.tiers import offloading
from tests.support.transports import TRANSPORTS
from zerofit.config import load_config
from zerofit.config.optimizers import OptimizerConfig
from zerofit.optim.factory import build_optimizer


class PaperLion(optim.Optimizer):
    """Algorithm 2 of the paper, written out as the oracle."""

    def __init__(self, parameters, lr, betas, weight_decay):
        super().__init__(parameters, {})
        self.settings = lr, *betas, weight_decay

    @torch.no_grad()
    def step(self):
        lr, beta1, beta2, decay = self.settings
        for p in self.param_groups[0]["params"]:
            m = self.state[p].get("m", 0)
            p -= lr * ((beta1 * m + (1 - beta1) * p.grad).sign() + decay * p)
            self.state[p]["m"] = beta2 * m + (1 - beta2) * p.grad


class BertAdam(optim.Optimizer):
    """Adam's moments as they stand."""

    def __init__(self, parameters, lr, weight_decay, eps, decoupled=True):
        super().__init__(parameters, {})
        self.settings = lr, weight_decay * decoupled, weight_decay * (not decoupled), eps

    @torch.no_grad()
    def step(self):
        lr, decay, l2, eps = self.settings
        for p in self.param_groups[0]["params"]:
            g, state = p.grad + l2 * p, self.state[p]
            state.update(m=0.9 * state.get("m", 0) + 0.1 * g, v=0.999 * state.get("v", 0) + 0.001 * g * g)
            p -= lr * (state["m"] / (state["v"].sqrt() + eps) + decay * p)


COMMON = {"lr": 0.02, "weight_decay": 0.1}
FROM_CONFIG = {
    "Adam decouples by default": ("Adam", {"eps": 1e-4}, optim.AdamW, {}),
    "Adam with L2": ("Adam", {"eps": 1e-4}, optim.Adam, {"adam_w_mode": False}),
    "AdamW": ("AdamW", {"eps": 1e-4, "betas": (0.8, 0.9)}, optim.AdamW, {}),
    "AMSGrad": ("AdamW", {"eps": 1e-4, "amsgrad": True}, optim.AdamW, {}),
    "no bias correction": ("AdamW", {"eps": 1e-3}, BertAdam, {"bias_correction": False}),
    "no bias correction, with L2": (
        "Adam",
        {"eps": 1e-3},
        partial(BertAdam, decoupled=False),
        {"bias_correction": False, "adam_w_mode": False},
    ),
    "SGD": ("SGD", {}, optim.SGD, {}),
    "SGD that maximizes": ("SGD", {"maximize": True}, optim.SGD, {}),
    "RMSprop": ("RMSprop", {"eps": 1e-3, "momentum": 0.5, "centered": True}, optim.RMSprop, {}),
    "Adafactor": ("Adafactor", {}, optim.Adafactor, {}),
    "SGD with dampening": ("SGD", {"momentum": 0.9, "dampening": 0.5}, optim.SGD, {}),
    "Nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}, optim.SGD, {}),
    "Lion": ("Lion", {"betas": (0.9, 0.99)}, PaperLion, {}),
    "Adagrad": ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}, optim.Adagrad, {}),
}


@pytest.mark.parametrize("ops", ["1", "0"], ids=["kernels", "fallback"])
@pytest.mark.parametrize("name", FROM_CONFIG)
def test_config_optimizer_matches_plain_pytorch(two, name, ops):
    kind, shared, oracle, config_only = FROM_CONFIG[name]

    def model():
        after_task(mock.patch.dict(os.environ, ZEROFIT_OPS=ops)) if "LOCAL_RANK" in os.environ else None
        return Case.model()

    section = {"type": kind, "params": COMMON | shared | config_only}
    case = Case(model, optimizer=partial(oracle, **COMMON, **shared), clip=0.5, config={"optimizer": section})
    assert (two.run(lambda rank: start_case(case, 1, rank, TRANSPORTS[0]).kernels)[0] == "pytorch") == (ops == "0")
    assert_matches(two, case, 3, TRANSPORTS[0])


def test_adam_without_bias_correction_resumes_at_another_stage_from_disk(two, tmp_path):
    options = COMMON | {"eps": 1e-3}
    section = {"optimizer": {"type": "Adam", "params": options | {"bias_correction": False}}}
    case = Case(optimizer=partial(BertAdam, **options), steps=4, config=section)

    def run(rank):
        train_engine(first := start_case(case, 0, rank, TRANSPORTS[0]), case, [0, 1])
        first.save_checkpoint(tmp_path)
        second = start_case(case.but(config=section | offloading("nvme", "nvme", tmp_path)), 3, rank, TRANSPORTS[0])
        second.load_checkpoint(tmp_path)
        return train_engine(second, case, [2, 3])

    assert_same_weights(two.run(run)[0], train_plain(case, 2))


def built(kind, model=None, **params):
    model = model or torch.nn.Linear(2, 2)
    section = load_config({"optimizer": {"type": kind, "params": params}}).optimizer
    return build_optimizer(section, model, model.parameters())


@pytest.mark.parametrize(
    ("kind", "params", "decay"),
    [
        ("AdamW", {}, 0),
        ("AdamW", {"torch_adam": True}, 0.01),
        ("Adam", {"torch_adam": True}, 0.01),
        ("Adam", {"torch_adam": True, "adam_w_mode": False}, 0),
        ("AdamW", {"torch_adam": True, "adam_w_mode": False}, 0.01),
        ("AdamW", {"torch_adam": True, "weight_decay": 0}, 0),
    ],
)
def test_torch_adam_brings_torchs_default_decay(kind, params, decay):
    assert built(kind, **params).param_groups[0]["weight_decay"] == decay


@pytest.mark.parametrize(
    ("params", "rates"),
    [({}, [1e-3, 1e-3]), ({"lr": 1}, [1, 1]), ({"muon_lr": 1}, [1, 1e-3]), ({"adam_lr": 1}, [1e-3, 1])],
)
def test_muons_two_rates_default_to_lr(params, rates):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    assert [group["lr"] for group in built("Muon", model, **params).param_groups] == rates


def test_torchs_optimizers_by_name_have_torchs_options_and_defaults():
    for name in (*OptimizerConfig.TORCH_TYPES, "SGD", "Adagrad"):
        cls, ours = getattr(optim, name), built(name)
        assert type(ours) is cls and ours.defaults == cls(torch.nn.Linear(2, 2).parameters()).defaults
        assert set(inspect.signature(cls).parameters) <= {"params", *OptimizerConfig.all_types()[name].spellings()}


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", ["Adadelta", "Adamax", "ASGD", "NAdam", "RAdam", "RMSprop", "Rprop", "Adafactor"])
def test_users_own_optimizer_matches_plain_pytorch(several, stage, name):
    options = {"eps": 1e-4} if name in ("Adamax", "NAdam", "RMSprop") else {}
    assert_matches(several, Case(optimizer=partial(getattr(optim, name), lr=0.01, **options)), stage, TRANSPORTS[0])


@every_stage
def test_groups_keep_their_own_options_and_one_may_be_empty(several, transport, stage):
    def grouped(parameters):
        matrices, vectors = ([p for p in parameters if (p.dim() > 1) == wanted] for wanted in (True, False))
        groups = [{"params": matrices}, {"params": []}, {"params": vectors, "lr": 0.2, "weight_decay": 0}]
        return optim.SGD(groups, lr=0.05, weight_decay=0.3)

    assert_matches(several, Case(optimizer=grouped), stage, transport)


@every_stage
def test_optimizer_used_directly_is_an_error_that_says_what_to_call(two, stage):
    def run(rank):
        engine = start_case(Case(), stage, rank, TRANSPORTS[0])
        engine.backward(squares(engine, Turn(0, 0, rank)))
        with pytest.raises(RuntimeError, match=r"Call engine.step\(\)"):
            engine.optimizer.step()

    two.run(run)


def test_lbfgs_is_refused(one):
    (raised,) = one.attempt(lambda rank: start_case(Case(optimizer=optim.LBFGS), 1, rank, TRANSPORTS[0]))
    assert "LBFGS couples all parameters" in raised.message
