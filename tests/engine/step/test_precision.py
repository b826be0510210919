import math

import pytest
import torch

import zerofit
from tests.support.models import TiedLanguageModel, Weights, next_token_loss
from tests.support.parity import (
    Case,
    Turn,
    assert_same_bits,
    assert_same_weights,
    every_stage,
    sgd,
    train_plain,
    train_sharded,
)
from tests.support.ranks import DEVICE, start
from tests.support.transports import use_transport
from zerofit.config import load_config
from zerofit.engine.step.precision import LossScaler

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def train_with_master_weights(case, size, half, scale):
    """Mixed precision by hand: 16-bit weights, an fp32 sum of their gradients, and fp32 master weights."""
    master, compute = case.build(), case.build().to(half)
    optimizer = case.optimizer(master.parameters())
    for step in range(case.steps):
        for micro in range(case.accumulation):
            for rank in range(size):
                loss = case.loss(compute, Turn(step, micro, rank)) * (scale / case.accumulation)
                for p, gradient in zip(
                    master.parameters(), torch.autograd.grad(loss, compute.parameters()), strict=True
                ):
                    p.grad = gradient.float() / (scale * size) + (0 if p.grad is None else p.grad)
        torch.nn.utils.clip_grad_norm_(master.parameters(), case.clip)
        optimizer.step()
        optimizer.zero_grad()
        compute.load_state_dict(master.state_dict())
    return dict(master.cpu().state_dict())


@every_stage
@pytest.mark.parametrize("half", HALVES)
def test_16_bit_training_matches_master_weights_kept_by_hand(two, transport, stage, half):
    scale = 256 if half == "fp16" else 1
    config = {"fp16": {"loss_scale": scale}, "communication_data_type": "fp32"}
    config[half] = {**config.get(half, {}), "enabled": True}
    case = Case(TiedLanguageModel, next_token_loss, sgd, accumulation=2, clip=0.25, config=config)
    assert_same_weights(
        train_sharded(two, case, stage, transport), train_with_master_weights(case, 2, HALVES[half], scale)
    )


@every_stage
@pytest.mark.parametrize("half", HALVES)
def test_torch_autocast_matches_plain_autocast(two, transport, stage, half):
    scale = 256 if half == "fp16" else 1

    def plain_loss(model, turn):
        return next_token_loss(torch.autocast(DEVICE, HALVES[half])(model), turn)

    config = {"torch_autocast": {"enabled": True, "dtype": half}, "fp16": {"loss_scale": scale}}
    case = Case(TiedLanguageModel, next_token_loss, clip=0.25, config=config)
    expected = train_with_master_weights(case.but(loss=plain_loss), 2, torch.float32, scale)
    assert_same_weights(train_sharded(two, case, stage, transport), expected)
    assert not torch.allclose(expected["head.weight"], train_plain(case, 2)["head.weight"], rtol=0, atol=1e-6)


def weights_engine(stage, transport, **config):
    optimizer = {"type": "SGD", "params": {"lr": 1}}
    common = {"optimizer": optimizer, "gradient_clipping": 0, "communication": use_transport(transport)}
    return start(Weights(a=100, b=100), {**common, "zero_optimization": {"stage": stage}, **config})


@every_stage
def test_bf16_gradients_accumulate_in_fp32(two, transport, stage):
    def run(rank):
        engine = weights_engine(stage, transport, bf16={"enabled": True}, gradient_accumulation_steps=257)
        for gradient in [1.0] + [1 / 512] * 256:
            engine.backward(engine(a=gradient), scale_wrt_gas=False)
            engine.step()
        assert engine.full_state_dict()["a"].tolist() == [1 - 1.5] * 100

    two.run(run)


@every_stage
@pytest.mark.parametrize(("wire", "expected"), [(None, 1 + 2**-10), ("bf16", 1.0)])
def test_gradients_travel_in_the_type_that_the_config_names(two, transport, stage, wire, expected):
    def run(rank):
        engine = weights_engine(stage, transport, communication_data_type=wire)
        engine.backward(engine(a=1 + 2**-10))
        engine.step()
        assert engine.full_state_dict()["a"].tolist() == [1 - expected] * 100

    two.run(run)


@every_stage
@pytest.mark.parametrize("half", HALVES)
def test_infinity_on_one_rank_skips_the_step_on_all(three, transport, stage, half):
    config = {
        half: {"enabled": True, **({"initial_scale_power": 4} if half == "fp16" else {})},
        "optimizer": {"type": "AdamW"},
        "scheduler": {"type": "LRRangeTest", "params": {"lr_range_test_step_size": 1}},
    }

    def run(rank):
        results = []
        for gradients in ([1.0, 2.0], [1.0, math.inf if rank == 1 else 5.0, 2.0]):
            engine = weights_engine(stage, transport, **config)
            for gradient in gradients:
                engine.backward(engine(a=1.0, b=gradient))
                engine.step()
            assert (engine.global_steps, engine.skipped_steps) == (len(gradients), len(gradients) - 2)
            results.append(engine.full_state_dict())
        assert_same_bits(*results)

    three.run(run)


@every_stage
@pytest.mark.parametrize(("half", "steps"), [("bf16", 10), ("fp16", 1 + 16 + 10)])
def test_infinity_on_every_step_stops_the_run_and_names_the_parameter(two, transport, stage, half, steps):
    def run(rank):
        engine = weights_engine(stage, transport, **{half: {"enabled": True}})
        with pytest.raises(zerofit.ZerofitError, match="The gradient of b is infinite"):
            for _ in range(100):
                engine.backward(engine(a=1e-3, b=math.inf if rank else 1e-3))
                engine.step()
        assert engine.global_steps == steps - 1 and engine.full_state_dict()["a"].tolist() == [1] * 100

    two.run(run)


def test_loss_scale_follows_deepspeeds_rules():
    def scales(events, **settings):
        scaler = LossScaler(load_config({"fp16": {"enabled": True, "initial_scale_power": 3, **settings}}))
        return [scaler.record(overflow=event == "x") or scaler.scale for event in events]

    assert scales("xxxxx") == [8, 4, 2, 1, 1]
    assert scales("xx.....xx", loss_scale_window=2) == [8, 4, 4, 4, 8, 8, 16, 16, 8]
    assert scales("x.x.xx", consecutive_hysteresis=True) == [8, 8, 8, 8, 8, 4]
    assert scales("xxx", loss_scale=128) == [128] * 3


@every_stage
def test_fp16_train_batch_does_not_overflow_on_large_token_counts(two, transport, stage):
    def run(rank):
        engine = weights_engine(stage, transport, fp16={"enabled": True, "initial_scale_power": 8})
        count = 30_000 if rank else 10_000
        engine.train_batch(torch.ones(1), lambda engine, _: (engine(a=4.0 if rank else 8.0), count))
        assert engine.full_state_dict()["a"].tolist() == pytest.approx([1 - 5] * 100, rel=1e-3)

    two.run(run)


@pytest.mark.parametrize(
    ("kind", "patterns", "kept"),
    [("bf16", "auto", ["gate"]), ("fp16", None, ["gate", "sink"]), ("bf16", ["in", "absent"], ["sink", "plain"])],
)
def test_what_a_hugging_face_model_names_stays_fp32(one, kind, patterns, kept):
    class Naming(Weights):
        _keep_in_fp32_modules_strict, _keep_in_fp32_modules = ("gate",), ("sink",)

    def in_fp32(_rank):
        config = {kind: {"enabled": True}, "data_types": {"keep_in_fp32_modules": patterns}}
        engine = start(Naming(gate=2, sink=2, plain=2), config)
        return [name for name, p in engine.module.named_parameters() if p.dtype is torch.float32]

    assert one.run(in_fp32) == [kept]
