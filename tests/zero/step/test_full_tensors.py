"""Optimizers that need whole tensors, each of which lives on one owner rank."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim

from tests.support.models import Block, Stack, TiedLanguageModel, next_token_loss
from tests.support.parity import Case, adamw, assert_matches, every_stage, sgd, start_case, train_engine
from tests.support.transports import TRANSPORTS
from zerofit.optim.kinds import Reach, reach_of

ADAMW = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-4}


class Together:
    """Two plain optimizers, for the oracle."""

    def __init__(self, *parts):
        self.step = lambda: [part.step() for part in parts]
        self.zero_grad = lambda: [part.zero_grad() for part in parts]


def with_adamw(for_matrices, join=Together):
    def make(parameters):
        matrices = [p for p in parameters[1:] if p.dim() == 2]  # the first is the embedding and the head
        return join(for_matrices(matrices), adamw([p for p in parameters if not any(p is m for m in matrices)]))

    return make


def exact_gradients(model, turn):
    """Small whole numbers, whose sum is the same in any order. Muon iterates in bf16, which magnifies a last bit."""
    return model(turn)


class Linearised(TiedLanguageModel):
    def forward(self, turn):
        return sum((p * turn.tokens(9, *p.shape, salt=name).sub(4) * 12).sum() for name, p in self.named_parameters())


@every_stage
@pytest.mark.parametrize(("accumulation", "clip"), [(1, 0.0), (4, 1.0)])
def test_muon_from_the_config_is_torchs_muon_with_adamw(ranks, transport, stage, accumulation, clip):
    section = {"type": "muon", "params": {**ADAMW, "muon_lr": 0.02, "momentum": 0.9}}
    oracle = with_adamw(partial(optim.Muon, lr=0.02, weight_decay=0.1, momentum=0.9))
    case = Case(
        Linearised, exact_gradients, oracle, accumulation=accumulation, clip=clip, config={"optimizer": section}
    )
    assert_matches(ranks, case, stage, transport)


class TextbookShampoo(optim.Optimizer):
    """In numpy and float64, with the roots from an SVD."""

    def __init__(self, parameters, block, interval, damping):
        super().__init__(parameters, {})
        self.block, self.interval, self.damping, self.t, self.kept = block, interval, damping, 0, {}

    def average(self, key, value, beta):
        self.kept[key] = beta * self.kept.get(key, 0) + (1 - beta) * value
        return self.kept[key] / (1 - beta**self.t)

    def root(self, key, statistics):
        if (self.t - 1) % self.interval == 0:
            u, s, _ = np.linalg.svd(statistics)
            self.kept[key] = u @ np.diag((s + self.damping * s.max()) ** -0.25) @ u.T
        return self.kept[key]

    def step(self):
        self.t += 1
        for index, p in enumerate(self.param_groups[0]["params"]):
            for i in range(0, p.shape[0], self.block):
                for j in range(0, p.shape[1], self.block):
                    at, key = np.s_[i : i + self.block, j : j + self.block], f"{index} {i} {j}"
                    g = p.grad[at].double().cpu().numpy()
                    m, v = self.average(key + "m", g, 0.9), self.average(key + "v", g * g, 0.999)
                    left, right = self.average(key + "l", g @ g.T, 0.999), self.average(key + "r", g.T @ g, 0.999)
                    direction = self.root(key + "L", left) @ m @ self.root(key + "R", right)
                    direction *= np.linalg.norm(m / (np.sqrt(v) + ADAMW["eps"])) / np.linalg.norm(direction)
                    p.data[at] -= ADAMW["lr"] * (torch.from_numpy(direction).to(p) + ADAMW["weight_decay"] * p.data[at])


@every_stage
@pytest.mark.parametrize("on_host", [False, True])
def test_shampoo_matches_the_textbook_on_any_number_of_ranks(ranks, transport, stage, on_host):
    params = {**ADAMW, "block_size": 8, "root_interval": 2, "damping": 0.01, "preconditioners_on_host": on_host}
    oracle = with_adamw(partial(TextbookShampoo, block=8, interval=2, damping=0.01))
    config = {"optimizer": {"type": "Shampoo", "params": params}}
    assert_matches(
        ranks, Case(TiedLanguageModel, next_token_loss, oracle, steps=4, clip=0.25, config=config), stage, transport
    )


@pytest.mark.parametrize("kind", ["Muon", "Shampoo"])
@pytest.mark.parametrize("stage", [0, 3])
def test_state_per_rank_falls_as_one_over_the_ranks(ranks_of, kind, stage):
    model = partial(Stack, block=partial(Block, 32, 96), width=32, depth=9)
    case = Case(model, steps=1, config={"optimizer": {"type": kind}})

    def held(rank):
        engine = start_case(case, stage, rank, TRANSPORTS[0])
        train_engine(engine, case)
        return {row.kind: row.measured for row in engine.memory_report().rows}["optimizer"]

    (alone,) = ranks_of(1).run(held)
    for size in (2, 3):
        shares = ranks_of(size).run(held)
        assert sum(shares) == alone and max(shares) < 1.1 * alone / size


class LayerwiseSGD(optim.Optimizer):
    """Normalises each tensor's gradient, or with `coupled` all of them together, and assigns `.data`."""

    def __init__(self, parameters, coupled=False):
        super().__init__(parameters, {"lr": 0.05, "steps": 0})
        self.coupled = coupled

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        for p in group["params"]:
            norm = torch.cat([q.grad.flatten() for q in (group["params"] if self.coupled else [p])]).norm()
            p.data = p - group["lr"] * p.grad / norm / group["steps"]


@every_stage
@pytest.mark.parametrize(
    ("optimizer", "reach"),
    [(optim.Adafactor, Reach.TENSOR), (LayerwiseSGD, Reach.TENSOR), (partial(LayerwiseSGD, coupled=True), Reach.MODEL)],
    ids=["Adafactor", "unknown", "unknown and coupled"],
)
def test_users_optimizer_gets_what_it_needs(several, transport, stage, optimizer, reach):
    assert reach_of(optimizer(nn.Linear(2, 2).parameters())) is reach
    assert_matches(several, Case(optimizer=optimizer, accumulation=2, clip=0.25), stage, transport)


@every_stage
def test_list_of_optimizers_matches_stepping_each(several, transport, stage):
    def make(parameters):
        in_a_rank = torch.distributed.is_initialized()
        return with_adamw(optim.Adafactor, (lambda *parts: parts) if in_a_rank else Together)(parameters)

    assert_matches(several, Case(TiedLanguageModel, next_token_loss, make, clip=0.25), stage, transport)


@every_stage
def test_step_hook_sees_the_gradients_and_a_group_can_be_added_later(two, transport, stage):
    def make(parameters):
        optimizer = sgd(parameters[:6])
        groups = optimizer.param_groups
        optimizer.register_step_pre_hook(lambda *_: [p.grad.mul_(3) for g in groups for p in g["params"]] and None)
        optimizer.register_step_post_hook(lambda *_: (len(groups) == 1 and later.append(optimizer)) or None)
        later.append(parameters[6:])
        return optimizer

    def add_group(module, step):
        if step == 1:
            parameters, optimizer = later[-2:]
            module.zero_grad()
            optimizer.add_param_group({"params": parameters, "lr": 0.01})
        if step == 2:
            later.clear()

    later = []
    assert_matches(two, Case(optimizer=make, before_step=add_group), stage, transport)


class TextbookLamb(optim.Optimizer):
    """In numpy and float64."""

    def __init__(self, parameters, corrects, largest):
        super().__init__(parameters, {})
        self.corrects, self.largest, self.t = corrects, largest, 0

    def step(self):
        self.t += 1
        for p in self.param_groups[0]["params"]:
            w, g, state = p.detach().double().cpu().numpy(), p.grad.double().cpu().numpy(), self.state[p]
            state.update(m=0.9 * state.get("m", 0) + 0.1 * g, v=0.999 * state.get("v", 0) + 0.001 * g * g)
            u = state["m"] / (np.sqrt(state["v"]) + 1e-4) + 0.1 * w
            trust = np.clip(np.linalg.norm(w) / np.linalg.norm(u), 0.01, self.largest) if w.any() else 1
            rate = 0.01 * (np.sqrt(1 - 0.999**self.t) / (1 - 0.9**self.t) if self.corrects else 1)
            p.data.copy_(torch.from_numpy(w - rate * trust * u))


@pytest.mark.parametrize(("stage", "corrects", "largest"), [(0, True, 10), (3, False, 0.3)])
def test_lamb_from_the_config_is_the_textbooks(several, transport, stage, corrects, largest):
    section = {"type": "lamb", "params": {**ADAMW, "bias_correction": corrects, "max_coeff": largest}}
    oracle = partial(TextbookLamb, corrects=corrects, largest=largest)
    assert_matches(several, Case(optimizer=oracle, clip=1.0, config={"optimizer": section}), stage, transport)
