"""A checkpoint that the release 8e159ff wrote. Never rewrite it.

That release ran `start_run` and `train` on 2 ranks at stage 3, and saved in mid-step, after 5 micro-batches.
"""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.parity import assert_same_weights
from tests.support.ranks import DEVICE, start

FIXTURE = Path(__file__).with_name("fixtures") / "release-8e159ff"
SAMPLES = torch.arange(96.0, device="cpu").sin().view(32, 3)
OPTIONS = {"lr": 0.05, "weight_decay": 0.1, "eps": 1e-4}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(size, 12 - size) for size in (3, 9, 3))
        self.blocks[2].bias.requires_grad_(False)
        for index, parameter in enumerate(self.parameters()):  # no random numbers, which a torch release may change
            parameter.data.copy_(torch.arange(parameter.numel()).add(index).cos().view_as(parameter))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x.square().mean()


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def halve_each_step(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def start_run(stage):
    """Its per-parameter state is the sum of the weights after each step."""
    config = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 0.1}
    config |= {"optimizer": {"type": "AdamW", "params": OPTIONS}, "zero_optimization": {"stage": stage}}
    engine, counter = start(Model().to(DEVICE), config, lr_scheduler=halve_each_step), Counter()
    engine.add_companion("sum", fill=0)
    engine.add_state("counter", counter)
    engine.add_step_observer(
        lambda _: engine.for_each_shard(lambda _, total, weight: total.add_(weight), "sum", "weight", writes="sum")
    )
    return engine, engine.dataloader(SAMPLES, shuffle=False), counter


def train(engine, loader, counter, until):
    for batch in loader:
        engine.backward(engine(batch))
        engine.step()
        counter.count += 1
        if counter.count == until:
            return


def train_plain():
    model = Model().cpu()
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer = torch.optim.AdamW(trainable.values(), **OPTIONS)
    scheduler, sums = halve_each_step(optimizer), dict.fromkeys(trainable, 0)
    for batch in SAMPLES.split(8):
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        sums = {name: sums[name] + parameter.detach() for name, parameter in trainable.items()}
    return dict(model.state_dict()), sums


@pytest.mark.parametrize(("size", "zero_stage"), [(2, 3), (2, 0), (1, 2)])
def test_it_resumes_and_ends_where_plain_pytorch_does(ranks_of, size, zero_stage):
    weights, sums = train_plain()

    def run(rank):
        engine, loader, counter = start_run(zero_stage)
        _, client_state = engine.load_checkpoint(FIXTURE)
        assert (client_state, engine.global_steps, counter.count) == ({"note": "mid-step"}, 2, 5)
        train(engine, loader, counter, until=8)
        return dict(engine.full_state_dict()), {name: engine.full_tensor(name, "sum").cpu() for name in sums}

    for result in ranks_of(size).run(run):
        assert_same_weights(result, (weights, sums))
