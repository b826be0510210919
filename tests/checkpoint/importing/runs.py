"""Small runs that DeepSpeed, zerofit and plain PyTorch can each make. DeepSpeed saves them halfway."""

import argparse
import copy
import enum
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from tests.support.ranks import start
from tests.support.saved_runs import collect_warnings

FIXTURES = Path(__file__).with_name("fixtures")
SAVED_AT, STEPS, BATCH, VOCABULARY = 3, 6, 6, 7


class Net(nn.Module):
    """It has tied weights, a module used twice, frozen ones, a scalar, buffers and extra state, in odd sizes."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.embedding = nn.Embedding(VOCABULARY, 5)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.blocks = nn.ModuleList([nn.Linear(5, 5)] * 2)
        self.norm = nn.LayerNorm(5)
        self.head = nn.Linear(5, VOCABULARY)
        self.head.weight = self.embedding.weight
        self.register_buffer("shift", torch.randn(5, 3).t())  # not contiguous
        self.register_buffer("calls", torch.tensor(0))
        self.label = f"drawn as {torch.randint(1000, ()).item()}"

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]

    def forward(self, tokens):
        self.calls += 1
        x = self.frozen(self.embedding(tokens[:, :-1])) + self.shift.to(self.gain.dtype)
        for block in self.blocks:
            x = x + torch.tanh(block(x))
        return F.cross_entropy((self.gain * self.head(self.norm(x))).float().flatten(0, 1), tokens[:, 1:].flatten())


def net(seed):
    torch.manual_seed(seed)
    with torch.device("cpu"):
        return Net()


def two_groups(model):
    """With the frozen weights in them, which DeepSpeed leaves out."""
    matrices = [p for p in model.parameters() if p.dim() == 2]
    rest = [p for p in model.parameters() if p.dim() < 2]
    return [{"params": matrices}, {"params": rest, "weight_decay": 0.0, "lr": 0.005}]


def adamw(model):
    # With the usual eps, Adam turns the rounding noise in a gradient that should be 0 into a full-size step.
    return torch.optim.AdamW(two_groups(model), lr=0.02, weight_decay=0.1, eps=1e-4)


def adamw_in_one_group(model):
    """Below stage 3, DeepSpeed reports the state of no later group."""
    return torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.1, eps=1e-4)


def sgd(model):
    return torch.optim.SGD(two_groups(model), lr=0.05, momentum=0.9, weight_decay=0.01)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)


class Phase(enum.Enum):
    WARM = "warm"


def client_state(rank):
    return {
        "rank": rank,
        "args": argparse.Namespace(rate=0.5, folder=Path("runs/first"), phase=Phase.WARM),
        "history": torch.arange(6.0).view(2, 3),
        "order": np.arange(4),
        "seen": {1, 2},
    }


@dataclass(frozen=True)
class Run:
    stage: int
    ranks: int = 2
    optimizer: Callable | None = adamw
    """From the model, unless the config has one."""
    scheduler: Callable | None = halving
    config: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    exclude_frozen: bool = False
    saved_at: int = SAVED_AT
    overflows_at: tuple = ()

    def but(self, **changes):
        return replace(self, **changes)

    def settings(self):
        zero = {"stage": self.stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000} | self.zero
        if self.stage == 3:
            zero = {"stage3_param_persistence_threshold": 0} | zero
        common = {"train_batch_size": BATCH, "gradient_clipping": 0.0, "zero_allow_untested_optimizer": True}
        return copy.deepcopy(common | {"zero_optimization": zero} | self.config)


def batch(step):
    return torch.randint(VOCABULARY, (BATCH, 4), generator=torch.Generator().manual_seed(step), device="cpu")


def train(engine, run, steps):
    for step in steps:
        loss = engine(batch(step)[dist.get_rank() :: dist.get_world_size()].to(engine.device))
        engine.backward(loss * (float("inf") if step in run.overflows_at else 1))
        engine.step()


def tensors_of(state):
    return {name: value.cpu() for name, value in state.items() if isinstance(value, torch.Tensor)}


def plain(run, steps=STEPS):
    """The state_dict after an uninterrupted run in one process."""
    model = net(0)
    optimizer = run.optimizer(model)
    scheduler = run.scheduler and run.scheduler(optimizer)
    for step in range(steps):
        model(batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
    return tensors_of(model.state_dict())


def start_zerofit(run, stage):
    """On a rank. Its model starts from other values, but for the frozen ones that a checkpoint lacks."""
    model = net(1)
    if run.exclude_frozen:
        model.frozen.load_state_dict(net(0).frozen.state_dict())
    optimizer = run.optimizer and run.optimizer(model)
    return start(model, run.but(stage=stage, zero={}).settings(), optimizer=optimizer, lr_scheduler=run.scheduler)


def resume(run, stage, folder):
    """On a rank: the state_dict at the end of the run, and the warnings from the load on."""
    engine, warnings = start_zerofit(run, stage), collect_warnings()
    engine.load_checkpoint(folder)
    train(engine, run, range(engine.global_steps, STEPS))
    return tensors_of(engine.full_state_dict()), warnings


def use_deepspeed(rank):
    """Prepares a bare pool."""
    size = str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, LOCAL_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1")
    sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # nothing to compile
    type(deepspeed.get_accelerator()).is_fp16_supported = lambda _: True  # torch computes in it on any CPU


def _as_deepspeed_reports(engine, kinds):
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    found = {}
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            is_master = parameter.dtype is torch.float32 and engine.zero_optimization_stage() < 3
            weight = parameter if is_master or not engine.zero_optimization() else safe_get_full_fp32_param(parameter)
            found[name] = weight.detach().clone()
            found |= {f"{name} {kind}": safe_get_full_optimizer_state(parameter, kind).clone() for kind in kinds}
    scaler = getattr(engine.optimizer, "loss_scaler", None)
    counters = [engine.global_steps, engine.skipped_steps, scaler.cur_scale if scaler else 1]
    return found | {"counters": torch.tensor(counters, dtype=torch.float64)}


def as_zerofit_reports(engine, kinds=()):
    found, state = {}, engine.full_state_dict()
    for name, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            found[name] = state[name].cpu()
            found |= {f"{name} {kind}": engine.full_tensor(name, kind).cpu() for kind in kinds}
    counters = [engine.global_steps, engine.skipped_steps, engine.loss_scale]
    return found | {"counters": torch.tensor(counters, dtype=torch.float64, device="cpu")}


def under_deepspeed(run, folder, kinds=()):
    """On a rank. Gives the master weights and counters at the save, with some of the state, and at the end."""
    import deepspeed

    model = net(0)
    made = {"optimizer": run.optimizer(model)} if run.optimizer else {"model_parameters": list(model.parameters())}
    engine = deepspeed.initialize(model=model, config=run.settings(), lr_scheduler=run.scheduler, **made)[0]
    train(engine, run, range(run.saved_at))
    state = client_state(dist.get_rank())
    engine.save_checkpoint(str(folder), client_state=state, exclude_frozen_parameters=run.exclude_frozen)
    saved = _as_deepspeed_reports(engine, kinds)
    train(engine, run, range(run.saved_at, STEPS))
    ended = _as_deepspeed_reports(engine, ())
    engine.destroy()
    return saved, ended
