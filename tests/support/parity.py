"""Trains a case in zerofit, and in one plain PyTorch process that accumulates the same micro-batches."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pytest
import torch

from tests.support.models import Stack
from tests.support.ranks import DEVICE, start
from tests.support.transports import use_transport

every_stage = pytest.mark.parametrize("stage", [0, 1, 2, 3])


@dataclass(frozen=True)
class Turn:
    """One micro-batch of one rank."""

    step: int
    micro: int
    rank: int

    def generator(self, salt=""):
        return torch.Generator().manual_seed(zlib.crc32(f"{self}{salt}".encode()))

    def floats(self, *shape, salt=""):
        return torch.randn(*shape, generator=self.generator(salt), device="cpu").to(DEVICE)

    def tokens(self, below, *shape, salt=""):
        return torch.randint(below, shape, generator=self.generator(salt), device="cpu").to(DEVICE)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # With the usual eps, Adam turns the rounding noise in a gradient that should be 0 into a full-size step.
    return torch.optim.AdamW(parameters, lr=0.01, weight_decay=0.1, eps=1e-4)


def squares(model, turn):
    return model(turn.floats(4, 7)).square().mean()


@dataclass(frozen=True)
class Case:
    model: Callable = Stack
    loss: Callable = squares
    """From the model or the engine, and a Turn. A list of losses gets one backward each."""
    optimizer: Callable = sgd
    steps: int = 3
    accumulation: int = 1
    clip: float = 0.0
    config: dict = field(default_factory=dict)
    before_step: Callable = lambda module, step: None

    def build(self, seed=0):
        with torch.device("cpu"):
            torch.manual_seed(seed)
            return self.model().to(DEVICE)

    def but(self, **changes):
        return replace(self, **changes)


def _backward_all(losses, backward):
    for loss in [losses] if isinstance(losses, torch.Tensor) else losses:
        backward(loss)


def weights_of(model, state):
    names = dict(model.named_parameters(remove_duplicate=False))
    return {name: value.cpu() for name, value in state.items() if name in names}


def train_plain(case, size):
    model = case.build()
    optimizer = case.optimizer([p for p in model.parameters() if p.requires_grad])
    for step in range(case.steps):
        case.before_step(model, step)
        for micro in range(case.accumulation):
            for rank in range(size):
                losses = case.loss(model, Turn(step, micro, rank))
                _backward_all(losses, lambda loss: (loss / (size * case.accumulation)).backward(retain_graph=True))
        if case.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), case.clip)
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model, model.state_dict())


def start_case(case, stage, rank, transport):
    """Each rank builds the model from its own seed, so every test also shows that rank 0's weights win."""
    config = {"gradient_accumulation_steps": case.accumulation, "gradient_clipping": case.clip, **case.config}
    config["zero_optimization"] = {"stage": stage, **config.get("zero_optimization", {})}
    config["communication"] = {**use_transport(transport), **config.get("communication", {})}
    optimizer = None if "optimizer" in config else case.optimizer
    return start(case.build(seed=rank), config, optimizer=optimizer)


def loss_fn_of(case, step):
    """For a batch that has the numbers of the micro-batches."""
    return lambda engine, micro: case.loss(engine, Turn(step, int(micro), engine.data_parallel_rank))


def train_engine(engine, case, steps=None):
    for step in steps or range(case.steps):
        case.before_step(engine.module, step)
        if "pipeline" in case.config:
            engine.train_batch(torch.arange(case.accumulation), loss_fn_of(case, step))
            continue
        for micro in range(case.accumulation):
            losses = case.loss(engine, Turn(step, micro, engine.data_parallel_rank))
            keep = not isinstance(losses, torch.Tensor)
            _backward_all(losses, lambda loss, keep=keep: engine.backward(loss, retain_graph=keep))
            engine.step()
    return weights_of(engine.module, engine.full_state_dict())


def train_sharded(ranks, case, stage, transport):
    """The weights, which are checked to have the same bits on all ranks."""
    first, *others = ranks.run(lambda rank: train_engine(start_case(case, stage, rank, transport), case))
    for other in others:
        assert_same_bits(other, first)
    return first


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_weights(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-6)


def assert_matches(ranks, case, stage, transport):
    per_batch = case.config.get("tensor_parallel", {}).get("size", 1) * case.config.get("sequence_parallel_size", 1)
    expected = train_plain(case, ranks.size // per_batch // case.config.get("pipeline", {}).get("stages", 1))
    untrained = case.build().state_dict()
    assert any(not torch.equal(value, untrained[name].cpu()) for name, value in expected.items()), "nothing trains"
    assert_same_weights(train_sharded(ranks, case, stage, transport), expected)
