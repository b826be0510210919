"""`deepspeed.initialize`, its engine, and the helpers that scripts import."""

import argparse
import contextlib
import json
import os
from unittest import mock

import pytest
import torch
from torch.utils.data import DistributedSampler

from tests.support.models import Stack, Weights
from tests.support.parity import Case, Turn, assert_same_bits, assert_same_weights, squares, train_engine, train_plain
from tests.support.ranks import DEVICE, after_task
from zerofit import ConfigError, ZerofitError
from zerofit.compat import deepspeed

ADAM = {"optimizer": {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.1}}, "gradient_clipping": 0}


def initialize(model=None, config=ADAM, stage=3, **options):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    config = config and config | {"zero_optimization": zero | config.get("zero_optimization", {})}
    made = deepspeed.initialize(model=model or Case().build(), config=config, **options)
    after_task(contextlib.ExitStack()).callback(made[0].destroy)
    return made


def two_groups(parameters):
    parameters = list(parameters)
    vectors = {"params": (p for p in parameters if p.dim() == 1), "weight_decay": 0, "lr": 0.03}
    return [{"params": [p for p in parameters if p.dim() > 1]}, vectors]


def test_groups_in_model_parameters_reach_the_configs_optimizer(aliased):
    case = Case(optimizer=lambda ps: torch.optim.AdamW(two_groups(ps), lr=0.01, eps=1e-4, weight_decay=0.1))

    def train(_rank):
        model = case.build()
        return train_engine(initialize(model, model_parameters=two_groups(model.parameters()))[0], case)

    assert_same_weights(aliased(2).run(train)[0], train_plain(case, 2))


def test_initialize_fills_in_the_scripts_arguments(aliased, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(ADAM))

    def start(_rank):
        args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepscale_config", str(path)])
        initialize(config=None, args=args)
        with_a_rank = argparse.Namespace(local_rank=-1)
        initialize(args=with_a_rank)
        return (
            args.deepspeed_config,
            hasattr(args, "local_rank"),
            with_a_rank.local_rank == int(os.environ["LOCAL_RANK"]),
        )

    assert aliased(2).run(start) == [(str(path), False, True)] * 2


def test_a_device_rank_that_is_not_the_ranks_gpu_is_refused(one):
    def start(_rank):
        after_task(mock.patch.dict(os.environ))
        after_task(mock.patch("zerofit.compat.initializing.select_device", return_value=torch.device("cuda", 0)))
        with pytest.raises(ZerofitError, match="device_rank is 3, but this rank runs on cuda:0"):
            initialize(args=argparse.Namespace(device_rank=3))

    one.run(start)


def test_a_script_without_a_launcher_finds_its_place_in_the_environment(one):
    def start(_rank):
        after_task(mock.patch.dict(os.environ, clear=True))
        deepspeed.init_distributed()
        return dict(os.environ)

    assert one.run(start) == [{"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}]


def test_the_config_comes_from_the_scripts_flag_and_the_loader_has_deepspeeds_order(aliased, tmp_path):
    (path := tmp_path / "ds.json").write_text(json.dumps(ADAM | {"train_micro_batch_size_per_gpu": 2}))

    def batches(_rank):
        args = deepspeed.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", str(path)])
        engine, optimizer, loader, scheduler = initialize(config=None, args=args, training_data=list(range(9)))
        assert (optimizer, scheduler, engine.config["optimizer"]) == (engine.optimizer, None, ADAM["optimizer"])
        endless = deepspeed.utils.RepeatingLoader(loader)
        return torch.cat([next(endless) for _ in range(2 * len(loader))]).tolist()

    assert aliased(2).run(batches) == [2 * list(DistributedSampler(range(9), 2, rank)) for rank in range(2)]


def test_the_default_device_does_not_reach_the_loaders_order(aliased):
    def samples(_rank):
        config = ADAM | {"train_micro_batch_size_per_gpu": 2}
        loader = initialize(config=config, training_data=list(range(9)), collate_fn=list)[2]
        with torch.device("meta"):
            return [sample for batch in loader for sample in batch]

    assert aliased(2).run(samples) == [list(DistributedSampler(range(9), 2, rank)) for rank in range(2)]


def test_an_overflow_shows_on_the_optimizer_and_the_engine(aliased):
    def steps(_rank):
        config = ADAM | {"fp16": {"enabled": True, "initial_scale_power": 2}, "gradient_accumulation_steps": 2}
        engine, optimizer, *_ = initialize(Weights(w=3), config)
        seen = []
        for gradient in (1, torch.inf, 1, 1):
            scaled = engine.backward(engine(w=gradient))
            engine.step()
            seen.append((optimizer.overflow, engine.was_step_applied()))
        return seen, scaled.item(), engine.micro_steps, engine.global_steps, engine.get_lr()

    seen = [(False, False), (True, False), (True, False), (False, True)]
    assert aliased(2).run(steps) == [(seen, 1.5, 4, 2, [0.01])] * 2


def test_whole_gradients_weights_and_state_can_be_read_and_written(aliased):
    def use(rank):
        engine, *_ = initialize(model := Weights(w=5))
        utils = deepspeed.utils
        engine.backward(engine(w=rank + 1.0))
        gradient = utils.safe_get_full_grad(model.w)
        utils.safe_set_full_grad(model.w, gradient * 2)
        engine.step()
        utils.safe_set_full_fp32_param(model.w, torch.arange(5.0))
        state = utils.safe_get_full_optimizer_state(model.w, "exp_avg")
        return gradient.cpu(), state.cpu(), utils.safe_get_full_fp32_param(model.w).cpu()

    assert_same_weights(aliased(2).run(use)[1], (torch.full((5,), 1.5), torch.full((5,), 0.3), torch.arange(5.0)))


def test_saved_models_and_checkpoints_hold_the_trained_weights(aliased, tmp_path):
    def save(_rank):
        gathers = {"bf16": {"enabled": True, "auto_cast": True}}
        gathers["zero_optimization"] = {"stage3_gather_16bit_weights_on_model_save": True}
        engine, *_ = initialize(config=ADAM | gathers)
        weights = train_engine(engine, Case())
        assert engine.save_16bit_model(tmp_path) and engine.save_checkpoint(tmp_path / "run")
        assert not initialize()[0].save_16bit_model(tmp_path / "never")
        return weights

    weights = aliased(2).run(save)[0]
    assert_same_bits(torch.load(tmp_path / "pytorch_model.bin"), {name: w.bfloat16() for name, w in weights.items()})
    loaded = deepspeed.utils.zero_to_fp32.load_state_dict_from_zero_checkpoint(Stack(), tmp_path / "run")
    assert_same_bits(dict(loaded.state_dict()), weights)
    assert not (tmp_path / "never").exists()


def test_a_save_takes_zerofits_own_options(aliased, tmp_path):
    def save(_rank):
        engine, *_ = initialize()
        for tag in ("step1", "step2"):
            engine.save_checkpoint(tmp_path, tag, keep_last=1)

    aliased(2).run(save)
    assert (tmp_path / "step2").exists() and not (tmp_path / "step1").exists()


def test_deepspeeds_checkpoint_function_and_compile_keep_the_result(aliased):
    def run(stack, x):
        for block in stack.blocks:
            x = deepspeed.checkpointing.checkpoint(block, x)
        return x

    def train(_rank):
        engine, *_ = initialize(Case(lambda: Stack(run)).build(), {"gradient_clipping": 0}, optimizer=Case.optimizer)
        engine.compile(backend="eager", compile_kwargs={"mode": None, "fullgraph": False})
        return train_engine(engine, Case())

    assert_same_weights(aliased(2).run(train)[0], train_plain(Case(), 2))


@pytest.mark.parametrize(
    ("make", "cls", "options"),
    [
        (lambda ops, p: ops.adam.FusedAdam(p, 0.1), "AdamW", {"lr": 0.1, "weight_decay": 0}),
        (lambda ops, p: ops.adam.FusedAdam(p, adam_w_mode=False, eps=1), "Adam", {"eps": 1}),
        (
            lambda ops, p: ops.adam.DeepSpeedCPUAdam(p, 0.1, True, (0.5, 0.6), 1, 2, False, False),
            "Adam",
            {"weight_decay": 2},
        ),
        (lambda ops, p: ops.adagrad.DeepSpeedCPUAdagrad(model_params=p), "Adagrad", {"lr": 0.01}),
        (lambda ops, p: ops.lion.DeepSpeedCPULion(p, weight_decay=3), "Lion", {"weight_decay": 3}),
        (lambda ops, p: ops.lamb.FusedLamb(p, max_coeff=0.3), "Lamb", {"max_coeff": 0.3}),
    ],
)
def test_optimizer_classes_make_the_plain_optimizer(make, cls, options):
    optimizer = make(deepspeed.ops, Stack().parameters())
    assert type(optimizer).__name__ == cls and options.items() <= optimizer.param_groups[0].items()


def test_a_schedule_class_follows_deepspeeds_curve():
    optimizer = torch.optim.SGD(Stack().parameters())
    schedule, rates = deepspeed.runtime.lr_schedules.WarmupLR(optimizer, 0, 1, warmup_num_steps=4), []
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    assert rates == pytest.approx([0, 0, 0.5, 0.792, 1], abs=1e-3)


def test_the_accelerator_names_this_device():
    accelerator = deepspeed.get_accelerator()
    accelerator.synchronize()
    assert accelerator.device_name() == DEVICE and accelerator.device_count() >= 1
    assert squares(Stack().to(accelerator.current_device_name()), Turn(0, 0, 0)).device.type == DEVICE


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: deepspeed.initialize(model=Stack()), ConfigError, "got no config"),
        (lambda: deepspeed.initialize(model=Stack(), config=ADAM, config_params={}), ConfigError, "two configs"),
        (lambda: deepspeed.initialize(config=ADAM), ZerofitError, "needs `model=`"),
        (lambda: deepspeed.initialize(model=Stack(), config=ADAM, mesh_param=(2, 2)), ZerofitError, "mesh_param"),
        (lambda: deepspeed.zero.Init(zero_quantized_weights=True), ZerofitError, "zero_quantized_weights"),
        (lambda: deepspeed.ops.adam.FusedAdam([], 0.1, lr=0.2), TypeError, "multiple values for argument 'lr'"),
        (lambda: deepspeed.ops.lion.FusedLion([], 0.1, (0.9, 0.9), 0, True, 1), TypeError, "too many positional"),
        (lambda: deepspeed.ops.adam.FusedAdam([], eps=-1), ConfigError, "FusedAdam: .*eps"),
        (lambda: type("Mine", (deepspeed.ops.adam.FusedAdam,), {}), TypeError, "torch.optim"),
    ],
)
def test_bad_calls_name_the_cause(call, error, words):
    with pytest.raises(error, match=words):
        call()
