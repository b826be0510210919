"""The low-bit optimizers of bitsandbytes and torchao. The oracle is each in one plain process.

Every rank gets the same batch, so that the mean gradient has the oracle's bits: else a code may round the other way.
"""

import functools

import pytest
import torch
from torch import nn

from tests.integrations.kit import refusal, slow
from tests.low_precision.kit import quiet
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    start_case,
    train_engine,
    train_plain,
)
from tests.support.ranks import after_task
from tests.support.tiers import offloading, play_a_gpu
from tests.support.transports import LATE
from zerofit import torch_internals

pytestmark = quiet


def layers():
    blocks = [nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64)) for _ in range(4)]
    return nn.Sequential(nn.Embedding(128, 64), *blocks)


def loss(model, turn):
    return model(Turn(turn.step, 0, 0).tokens(128, 16)).square().mean()


def optimizer_of(name, parameters):
    import bitsandbytes
    import torchao.optim

    library, _, kind = name.partition(".")
    return getattr(bitsandbytes.optim if library == "bnb" else torchao.optim, kind)(parameters, lr=1e-2)


def case_of(name, **config):
    return Case(layers, loss, functools.partial(optimizer_of, name), config=config)


def started(case, stage, rank, *, compiles=False):
    if not compiles:  # torchao compiles its update for each shape
        after_task(torch.compiler.set_stance("force_eager"))
    return start_case(case, stage, rank, LATE)


def oracle(case):
    with torch.compiler.set_stance("force_eager"):
        return train_plain(case, 1)


USUAL = ["bnb.AdamW8bit", "torchao.AdamW8bit"]
OTHERS = ["bnb.PagedAdamW8bit", "bnb.Lion8bit", "bnb.AdEMAMix8bit", "torchao.AdamW4bit", "torchao.AdamWFp8"]


@every_stage
@pytest.mark.parametrize("name", USUAL + OTHERS)
def test_it_matches_one_process_and_its_state_is_spread_and_planned(two, name, stage):
    case = case_of(name)

    def run(rank):
        weights = train_engine(engine := started(case, stage, rank), case)
        return weights, next(row for row in engine.memory_report().rows if row.kind == "optimizer")

    (weights, first), (_, second) = two.run(run)
    assert_same_bits(weights, oracle(case))
    assert max(first.measured, second.measured) < 0.56 * (first.measured + second.measured)
    tables = 2 * 1024 * 5 if "torchao" in name else 2 * 1024
    assert all(0 <= row.measured - row.planned <= tables for row in (first, second))


@pytest.mark.slow
def test_torchaos_compiled_update_matches_too(two):
    case = case_of("torchao.AdamW8bit")
    weights = two.run(lambda rank: train_engine(started(case, 3, rank, compiles=True), case))[0]
    assert_same_weights(weights, train_plain(case, 1))


@pytest.mark.parametrize(
    ("name", "state"),
    [
        *((name, state) for name in USUAL for state in ("none", "cpu")),
        (USUAL[0], "nvme"),
        slow("torchao.AdamW4bit", "none"),
    ],
)
def test_it_resumes_on_another_number_of_ranks(two, four, tmp_path, name, state):
    case = case_of(name, **offloading(state, "none", tmp_path)).but(steps=4)

    def save(rank):
        play_a_gpu()
        train_engine(engine := started(case, 3, rank), case, range(2))
        engine.save_checkpoint(tmp_path / "run")

    def resume(rank):
        play_a_gpu()
        (engine := started(case, 2, rank + 1)).load_checkpoint(tmp_path / "run")
        engine.offload_states()
        engine.reload_states()
        return train_engine(engine, case, range(2, 4))

    four.run(save)
    assert_same_bits(two.run(resume)[1], oracle(case))


@pytest.mark.parametrize("name", USUAL)
def test_its_own_state_dict_has_all_of_the_state_and_gives_each_rank_its_share_back(two, name):
    case = case_of(name).but(steps=4)

    def held(engine):
        tensors = torch_internals.tree_leaves(list(engine.optimizer.state.values()))
        return sum(each.numel() for each in tensors if isinstance(each, torch.Tensor))

    def run(rank):
        train_engine(first := started(case, 3, rank), case, range(2))
        saved, second = first.optimizer.state_dict(), started(case, 3, rank)
        weights = first.full_state_dict()
        with second.gathered():
            second.module.load_state_dict(weights)
        second.optimizer.load_state_dict(saved)
        assert held(second) == held(first) and len(saved["state"]) == len(weights)
        return train_engine(second, case, range(2, 4))

    assert_same_bits(two.run(run)[1], oracle(case))


def test_an_override_reaches_its_own_parameter_and_no_other(two):
    """Trainer keeps embeddings in 32 bits this way."""

    def model():
        import bitsandbytes

        manager = bitsandbytes.optim.GlobalOptimManager.get_instance()
        manager.initialize()
        manager.register_module_override((made := layers())[0], "weight", {"optim_bits": 32})
        return made

    def run(rank):
        import bitsandbytes

        try:
            return train_engine(started(case, 3, rank), case) if rank is not None else oracle(case)
        finally:
            bitsandbytes.optim.GlobalOptimManager.get_instance().initialize()

    case = case_of("bnb.AdamW8bit").but(model=model)
    assert_same_bits(two.run(run)[0], expected := run(None))
    assert not torch.equal(expected["0.weight"], oracle(case_of("bnb.AdamW8bit"))["0.weight"])


def test_a_config_can_name_it(two):
    case = case_of("bnb.AdamW8bit", optimizer={"type": "AdamW8bit", "params": {"lr": 1e-2, "weight_decay": 1e-2}})
    assert_same_bits(two.run(lambda rank: train_engine(started(case, 3, rank), case))[0], oracle(case))


def test_torchaos_state_on_disk_is_refused_by_name(two, tmp_path):
    case = case_of("torchao.AdamW8bit", **offloading("nvme", "none", tmp_path))
    assert "cannot lie on disk" in two.run(lambda rank: refusal(started, case, 3, rank))[0]


def test_torchaos_rate_stays_a_tensor_when_a_schedule_resumes(two, tmp_path):
    case = case_of("torchao.AdamW8bit", scheduler={"type": "WarmupLR", "params": {"warmup_num_steps": 9}})

    def run(rank):
        train_engine(first := started(case, 3, rank), case, range(2))
        first.save_checkpoint(tmp_path)
        (second := started(case, 3, rank)).load_checkpoint(tmp_path)
        return [train_engine(engine, case, range(2, 4)) for engine in (first, second)]

    assert_same_bits(*two.run(run)[0])
