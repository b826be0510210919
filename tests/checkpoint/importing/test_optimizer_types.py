"""An optimizer's class is told from what its state_dict holds."""

import pytest
import torch

from zerofit.checkpoint.importing.optimizer_types import UNKNOWN, type_of
from zerofit.optim.lion import Lion

NAMES = "Adadelta Adafactor Adagrad Adam Adamax ASGD Muon NAdam RAdam RMSprop Rprop SGD".split()
MAKERS = {name: getattr(torch.optim, name) for name in NAMES} | {"Lion": lambda params: Lion(params, 0.1, (0.9, 0.99))}


@pytest.mark.parametrize("name", MAKERS)
def test_each_class_is_told_before_and_after_its_first_step(name):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    optimizer = MAKERS[name]([weight])
    weight.grad = torch.ones(2, 2)
    for _ in range(2):
        assert type_of(optimizer.param_groups[0].keys(), optimizer.state[weight].keys()) == name
        optimizer.step()


def test_one_with_adams_options_and_other_state_is_not_taken_for_it():
    options = torch.optim.Adam([torch.ones(1)]).defaults.keys()
    assert type_of(options, {"step", "exp_avg", "exp_avg_sq", "slow_buffer"}) == UNKNOWN
    assert type_of({"lr", "betas", "eps"}, {"step", "exp_avg", "exp_avg_sq"}) == UNKNOWN
