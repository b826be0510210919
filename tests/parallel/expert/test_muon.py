"""Muon on experts that are split. It iterates in bf16, so the gradients here are whole numbers, exact in any order."""

import pytest
import torch
from torch import nn

from tests.optim.test_experts import MUON, holding
from tests.support.mixtures import with_size
from tests.support.parity import (
    Case,
    adamw,
    assert_matches,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.tiers import offloading
from tests.support.transports import LATE
from tests.zero.step.test_full_tensors import Together, exact_gradients

STACK = "blocks.1.experts.up"


class LinearExperts(nn.Module):
    def forward(self, hidden_states, top_k_index, top_k_weights):
        results = (hidden_states[:, None, None] @ self.up[top_k_index])[:, :, 0] + self.up_bias[top_k_index]
        return (results * top_k_weights[..., None]).sum(1)


class Exact(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (holding(LinearExperts, num_experts=4, up=(4, 5, 5), up_bias=(4, 5)) for _ in range(2))
        self.blocks, self.head = nn.ModuleList(holding(experts=each) for each in layers), nn.Linear(5, 2)

    def forward(self, turn):
        hidden, target, weights = turn.tokens(9, 3, 6, 5).sub(4.0)
        chosen = turn.tokens(4, 2, 6, 2, salt="experts")
        return sum(
            (each.experts(hidden, chosen[at], weights[:, :2]) * target).sum() for at, each in enumerate(self.blocks)
        )


class EachExpertApart:
    def __init__(self, parameters):
        self.stacks = [parameter for parameter in parameters if parameter.dim() == 3]
        self.matrices = [matrix for stack in self.stacks for matrix in stack.detach()]
        rest = adamw([parameter for parameter in parameters if parameter.dim() != 3])
        self.both, self.parameters = (
            Together(torch.optim.Muon(self.matrices, lr=0.02, weight_decay=0.1), rest),
            parameters,
        )

    def step(self):
        for matrix, gradient in zip(self.matrices, torch.cat([stack.grad for stack in self.stacks]), strict=True):
            matrix.grad = gradient
        self.both.step()

    def zero_grad(self):
        for parameter in self.parameters:
            parameter.grad = None


CASE = Case(Exact, exact_gradients, EachExpertApart, config=MUON | {"expert_parallel": {"modules": "*.experts"}})


@every_stage
@pytest.mark.parametrize("size", [2, 4])
def test_each_experts_matrix_gets_torchs_update(four, size, stage):
    assert_matches(four, with_size(CASE, size).but(accumulation=2), stage, LATE)


@pytest.mark.parametrize(("first", "then", "tier"), [(2, 4, "none"), (4, 1, "nvme"), (1, 2, "nvme")])
def test_the_momentum_is_whole_to_a_script_and_moves_between_sizes(four, tmp_path, first, then, tier):
    case = CASE.but(config=CASE.config | offloading(tier, "none", tmp_path))

    def run(rank):
        train_engine(engine := start_case(with_size(case, first), 3, rank, LATE), case, [0])
        engine.save_checkpoint(tmp_path / "run")
        momentum, state = engine.full_tensor(STACK, "momentum_buffer"), engine.optimizer.state_dict()
        assert_same_bits(state["state"][1]["momentum_buffer"], momentum.cpu())

        (engine := start_case(with_size(case, then), 1, rank, LATE)).load_checkpoint(tmp_path / "run")
        assert_same_bits(engine.full_tensor(STACK, "momentum_buffer"), momentum)
        train_engine(engine, case, [1])
        state = engine.optimizer.state_dict()
        engine.set_full_tensor(STACK, "momentum_buffer", momentum)
        assert_same_bits(engine.full_tensor(STACK, "momentum_buffer"), momentum)
        engine.optimizer.load_state_dict(state)
        return train_engine(engine, case, [2])

    assert_same_weights(four.run(run)[0], train_plain(CASE, 4))
