"""What tools reach for beyond `initialize`, `backward` and `step`."""

import argparse
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.compat.test_classic import ADAM, initialize
from tests.support.models import Block, Stack, Weights
from tests.support.parity import Case, Turn, assert_same_bits, assert_same_weights, squares, train_engine, train_plain
from tests.support.ranks import DEVICE
from zerofit import CheckpointError, ConfigError, ZerofitError
from zerofit.compat import deepspeed

SGD = {
    "optimizer": {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}},
    "gradient_clipping": 0,
}


def test_small_weights_are_on_every_rank_by_deepspeeds_default(aliased):
    def run(rank):
        model = nn.Sequential(nn.Linear(400, 300), nn.Linear(300, 2)).to(DEVICE)
        engine, *_ = deepspeed.initialize(model=model, config={"zero_optimization": {"stage": 3}})
        if rank:
            assert model[1](torch.ones(300, device=DEVICE)).isfinite().all()
        sizes = [(p.ds_persist, p.ds_status.name, p.partition_numel(), p.ds_tensor.numel()) for p in model.parameters()]
        engine.destroy()
        return sizes

    first, second = aliased(2).run(run)
    assert [each[:3] for each in first[:2]] == [(False, "NOT_AVAILABLE", 60_000), (True, "AVAILABLE", 150)]
    assert [a[3] + b[3] for a, b in zip(first, second, strict=True)] == [120_000, 300, 600, 2]
    assert not hasattr(nn.Parameter(torch.ones(1)), "ds_tensor") and not hasattr(torch.ones(1), "ds_status")


def test_the_hooks_come_off_for_generation_and_go_back(aliased):
    def run(rank):
        engine, optimizer, *_ = initialize(config=SGD)
        train_engine(engine, Case(), range(1))
        with deepspeed.zero.GatheredParameters(engine.parameters()), torch.no_grad():
            for hook in optimizer.forward_hooks + optimizer.backward_hooks:
                hook.remove()
            for _ in range(rank):
                squares(optimizer.module, Turn(0, 0, 0))
            optimizer._register_deepspeed_module(optimizer.module)
        with deepspeed.zero.unwrap_model_for_generation(engine) as model:
            assert model.first.weight.isfinite().all()
        return train_engine(engine, Case(), range(1, 3))

    assert_same_weights(aliased(2).run(run)[0], train_plain(Case(), 2))


def test_partitions_are_cut_as_deepspeed_cuts_them(aliased):
    def run(rank):
        engine, *_ = initialize(Weights(a=(5,)).to(DEVICE))
        utils, a = deepspeed.utils, engine.module.a
        engine.backward(engine(a=torch.arange(5.0, device=DEVICE)))
        gradient = utils.safe_get_local_grad(a)
        utils.safe_set_local_grad(a, gradient + rank)
        utils.safe_update_full_grad_vectorized([a], lambda full, _: full * 2)
        edited = utils.safe_get_full_grad(a)
        engine.step()
        utils.safe_set_local_fp32_param(a, torch.full((3,), float(rank)))
        utils.safe_set_local_optimizer_state(a, utils.safe_get_local_fp32_param(a) + 1, "exp_avg")
        with pytest.raises(ZerofitError, match="partition has 3 values"):
            utils.safe_set_local_fp32_param(a, torch.ones(5))
        return gradient.tolist(), edited.tolist(), utils.safe_get_full_optimizer_state(a, "exp_avg").tolist()

    rest = [0, 2, 4, 8, 10], [1, 1, 1, 2, 2]
    assert aliased(2).run(run) == [([0, 1, 2], *rest), ([3, 4, 0], *rest)]


def test_states_are_offloaded_by_deepspeeds_names(aliased):
    def run(_rank):
        kinds = deepspeed.runtime.zero.offload_config.OffloadStateTypeEnum
        engine, *_ = initialize(config=SGD)
        train_engine(engine, Case(), range(2))
        engine.offload_states(include=[kinds.optim_states, kinds.lp_grads], device="cpu", non_blocking=True)
        tiers = {row.kind: row.tier for row in engine.memory_report().rows if row.measured}
        assert (tiers["optimizer"], tiers["weights"], "gradients" in tiers) == ("host", "device", False)
        assert deepspeed.runtime.zero.offload_states.get_state_devices(engine, kinds.optim_states) == {
            torch.device("cpu")
        }
        engine.reload_states(non_blocking=True)
        return train_engine(engine, Case(), range(2, 3))

    assert_same_weights(aliased(2).run(run)[0], train_plain(Case(), 2))


@pytest.mark.parametrize("stage", [1, 3])
def test_unmanaged_accumulation_and_summed_gradients(aliased, stage):
    config = SGD | {
        "managed_gradient_accumulation": False,
        "gradient_allreduce_op": "sum",
        "gradient_accumulation_steps": 3,
    }

    def run(rank):
        engine, *_ = initialize(config=config, stage=stage)
        for step in range(3):
            engine.backward(squares(engine, Turn(step, 0, rank)))
            squares(engine, Turn(step, 1, rank)).backward()
            engine.step()
        return engine.full_state_dict()

    plain = Case(loss=lambda model, turn: squares(model, turn) * 4 / 3, accumulation=2)
    assert_same_weights(aliased(2).run(run)[0], train_plain(plain, 2))


def test_the_batch_size_changes_between_steps(aliased):
    def run(_rank):
        engine, *_ = initialize(config=SGD | {"train_micro_batch_size_per_gpu": 2})
        engine.set_train_micro_batch_size(4)
        with pytest.raises(ConfigError, match="20 is no multiple"):
            engine.set_train_batch_size(20)
        engine.set_train_batch_size(24)
        trained = train_engine(engine, Case(accumulation=3))
        assert engine.train_batch_size() == 24 and engine.tput_timer.avg_samples_per_sec() > 0
        engine.set_train_batch_size(48)
        assert engine.global_samples == 72
        assert engine.get_mom() == [0.9] and engine.optimizer_name() == "sgd" and not engine.zero_offload_param()
        return trained

    assert_same_weights(aliased(2).run(run)[0], train_plain(Case(accumulation=3), 2))


def test_the_optimizer_says_whether_the_gradient_has_overflowed(aliased):
    def run(rank):
        engine, optimizer, *_ = initialize(
            Weights(a=9).to(DEVICE), ADAM | {"fp16": {"enabled": True, "loss_scale": 64}}
        )
        found = []
        for gradient in (1.0, 1e4 * rank):
            engine.backward(engine(a=gradient))
            found.append(optimizer.check_overflow())
        return found, optimizer.overflow

    assert aliased(2).run(run) == [([False, True], True)] * 2


@dataclasses.dataclass
class Settings:
    rate: float


def test_an_object_in_client_state_is_loaded_only_once_its_class_is_allowed(aliased, tmp_path):
    state = {"settings": Settings(0.1), "args": argparse.Namespace(a=1), "step": 3}

    def run(_rank):
        engine, *_ = initialize()
        engine.save_checkpoint(tmp_path, client_state=state)
        with pytest.raises(CheckpointError, match=r"client_state\['settings'\] is a pickle of tests.*Settings"):
            engine.load_checkpoint(tmp_path)
        with torch.serialization.safe_globals([Settings]):
            return engine.load_checkpoint(tmp_path)[1]

    assert aliased(2).run(run) == [state] * 2


def test_a_checkpoint_loads_into_gathered_weights_and_converts_into_a_new_folder(aliased, tmp_path):
    converting = deepspeed.utils.zero_to_fp32

    def run(_rank):
        engine, *_ = initialize()
        saved = train_engine(engine, Case())
        engine.save_checkpoint(tmp_path / "saved")
        train_engine(engine, Case())
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            state = converting.load_state_dict_from_zero_checkpoint(engine.module, tmp_path / "saved").state_dict()
            assert_same_bits({name: value.cpu() for name, value in state.items()}, saved)
        assert_same_bits(engine.full_state_dict(), saved)
        return saved

    saved = aliased(2).run(run)[0]
    converting.convert_zero_checkpoint_to_fp32_state_dict(tmp_path / "saved", tmp_path / "a/b")
    converting.convert_zero_checkpoint_to_state_dict(tmp_path / "saved", tmp_path / "c", "bf16")
    assert_same_bits(torch.load(tmp_path / "a/b/pytorch_model.bin"), saved)
    assert_same_bits(torch.load(tmp_path / "c/pytorch_model.bin"), {name: saved[name].bfloat16() for name in saved})


@pytest.mark.parametrize("stage", [2, 3])
def test_a_part_that_is_added_or_unfrozen_trains_in_the_next_engine(aliased, stage):
    def change(model):
        torch.manual_seed(1)
        model.blocks.append(Block().to(DEVICE))
        return model.requires_grad_(True)

    def run(rank):
        model = Case().build()
        model.first.requires_grad_(False)
        engine, *_ = initialize(model, SGD, stage)
        change(model)
        with pytest.raises(ZerofitError, match=r"call deepspeed.initialize again"):
            train_engine(engine, Case())
        return train_engine(initialize(model, SGD, stage)[0], Case())

    assert_same_weights(aliased(2).run(run)[0], train_plain(Case(lambda: change(Stack().to(DEVICE))), 2))


@pytest.mark.parametrize("zero", [{}, {"shard_size": 1}], ids=["one group", "two groups"])
def test_ranks_may_destroy_an_engine_at_different_moments(aliased, zero):
    def run(rank):
        engine, *_ = initialize(config=SGD | {"zero_optimization": zero})
        trained = train_engine(engine, Case())
        if rank == 0:
            engine.destroy()
        dist.barrier()
        with deepspeed.zero.Init():
            model = Case().build()
        engine.destroy()
        assert_same_bits(initialize(engine.module)[0].full_state_dict(), trained)
        return train_engine(initialize(model, SGD)[0], Case())

    assert_same_weights(aliased(2).run(run)[0], train_plain(Case(), 2))


def test_leaf_marks_can_be_read_back():
    model, utils = Stack(), deepspeed.utils
    assert utils.set_z3_leaf_modules(model, ["Block"]) == list(model.blocks) == utils.get_z3_leaf_modules(model)
    utils.unset_z3_leaf_modules(model, [Block])
    assert utils.set_z3_leaf_modules_by_suffix(model, ["0.up", "none"]) == ([model.blocks[0].up], ["none"])
    assert utils.get_z3_leaf_modules(model) == [model.blocks[0].up]


def test_small_helpers():
    with deepspeed.OnDevice(torch.bfloat16, "meta"):
        model = Stack()
    weight = deepspeed.compression.helper.recursive_getattr(model, "blocks.1.up.weight")
    assert (weight.is_meta, weight.dtype, torch.get_default_dtype()) == (True, torch.bfloat16, torch.float32)
    deepspeed.compression.helper.recursive_setattr(model, "blocks.1.up", model.head)
    assert model.blocks[1].up is model.head
    accelerator = deepspeed.get_accelerator()
    state, drawn = accelerator.get_rng_state(), torch.rand(2, device=accelerator.device_name())
    accelerator.set_rng_state(state)
    assert torch.equal(drawn, torch.rand(2, device=accelerator.device_name())) and accelerator.on_accelerator(drawn)
