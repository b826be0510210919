"""What the checkpoint tests share: an engine's whole state, and ways to damage a folder."""

import json
import logging
from functools import partial
from unittest import mock

import pytest
import torch

from tests.support.models import Stack
from tests.support.parity import Case, adamw, start_case, train_engine
from tests.support.ranks import after_task
from tests.support.transports import TRANSPORTS
from zerofit import CheckpointError
from zerofit.checkpoint.format.manifest import _checksum_of

SCHEDULE = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}}
SMALL = Case(partial(Stack, depth=2), optimizer=adamw, steps=2, config=SCHEDULE)


def started(rank, case=SMALL, stage=3):
    return start_case(case, stage, rank, TRANSPORTS[0])


def trained(rank, case=SMALL, stage=3):
    train_engine(engine := started(rank, case, stage), case)
    return engine


def state_of(engine, kinds=("exp_avg", "exp_avg_sq")):
    """For `assert_same_bits`."""
    state = {name: value for name, value in engine.full_state_dict().items() if isinstance(value, torch.Tensor)}
    for name, parameter in engine.module.named_parameters():
        for kind in (
            kinds if parameter.requires_grad and parameter.dim() and parameter.numel() and engine.global_steps else ()
        ):
            state[f"{name} {kind}"] = engine.full_tensor(name, kind).cpu()
    rates = [group["lr"] for group in engine.optimizer.param_groups]
    return state | {"counters": [engine.global_steps, engine.skipped_steps, engine.loss_scale, *rates]}


def refusal(function, *arguments, **options):
    """The error's text. It is caught on the rank, so that the pool lives on."""
    with pytest.raises(CheckpointError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def collect_warnings():
    """On a rank: a list that fills until the running function ends."""
    texts = []
    note = mock.patch.object(logging.getLogger("zerofit"), "warning", lambda text, *parts: texts.append(text % parts))
    after_task(note)
    return texts


def shards(folder):
    return sorted(folder.glob("shard-*"))


def flip_byte(path, at):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def edit_manifest(folder, change):
    """With a right checksum, as another program would write it."""
    content = json.loads((folder / "manifest.json").read_text())
    del content["checksum"]
    change(content)
    (folder / "manifest.json").write_text(json.dumps({"checksum": _checksum_of(content), **content}))
