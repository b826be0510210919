import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

import zerofit
from tests.support.models import Weights
from tests.support.parity import (
    Case,
    assert_same_bits,
    assert_same_weights,
    start_case,
    train_engine,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, after_task, start
from zerofit.comm.transports import shared_memory

pytestmark = pytest.mark.skipif(DEVICE != "cpu" or not hasattr(os, "memfd_create"), reason="for CPUs on Linux")
SIZE = 3 << 20


def mapped_kib(field):
    """From the kernel's own accounts of this process's shared mappings."""
    total, ours = 0, False
    for line in Path("/proc/self/smaps").read_text().splitlines():
        key, *rest = line.split()
        ours = ours if key.endswith(":") else "memfd:zerofit" in line
        total += int(rest[0]) if ours and key == f"{field}:" else 0
    return total


@pytest.mark.parametrize("stage", [1, 2, 3])  # at stage 0, gloo's own all-reduce adds in another order
@pytest.mark.parametrize("half", [False, True])
def test_gives_the_same_bits_as_gloo(three, stage, half):
    case = Case(accumulation=2, clip=0.25, config={"bf16": {"enabled": half, "auto_cast": True}})
    assert_same_bits(train_sharded(three, case, stage, "shared"), train_sharded(three, case, stage, "pairwise"))


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.usefixtures("new_ranks")
def test_weights_exist_once_and_a_write_on_every_rank_counts_once(three, stage):
    def run(rank):
        config = {"zero_optimization": {"stage": stage}, "communication": {"shared_memory": True}}
        engine = start(Weights(w=SIZE), {**config, "optimizer": {"type": "SGD", "params": {"lr": 0}}})
        engine.w.data.mul_(2)
        assert mapped_kib("Anonymous") == 4 * SIZE // 1024
        engine.backward(engine(w=1.0))
        engine.step()
        assert engine.w.eq(2).all() and mapped_kib("Anonymous") == 0
        assert engine.memory_report().rows[0][2:] == (4 * SIZE // 3,) * 2

    three.run(run)


@pytest.mark.parametrize("obstacle", ["_host_identity", "_kernel_behaves", "Mapping"])
@pytest.mark.usefixtures("new_ranks")
def test_all_ranks_use_gloo_if_one_cannot_share(three, obstacle):
    def run(rank):
        if rank == 1:
            real = shared_memory.Mapping
            outcomes = {"_host_identity": [["another host"]], "_kernel_behaves": [False]}
            refuse = lambda descriptor, size: real(descriptor, size) if size == shared_memory.PAGE else os.close(-1)  # noqa: E731
            after_task(mock.patch.object(shared_memory, obstacle, side_effect=outcomes.get(obstacle, refuse)))
        engine = start_case(Case(), 3, rank, "shared")
        assert mapped_kib("Size") == 0
        return train_engine(engine, Case())

    for weights in three.run(run):
        assert_same_weights(weights, train_plain(Case(), 3))


@pytest.mark.usefixtures("new_ranks")
def test_model_keeps_its_weights_after_destroy_and_takes_the_mapping_with_it(two):
    def run(rank):
        engine = zerofit.initialize(Case().build(), {"zero_optimization": {"stage": 3}, "optimizer": {"type": "SGD"}})
        trained = train_engine(engine, Case())
        engine.destroy()
        assert mapped_kib("Size") > 0 and torch.equal(engine.module.head.weight, trained["head.weight"])
        del engine
        gc.collect()
        assert mapped_kib("Size") == 0

    two.run(run)
