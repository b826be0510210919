"""A run that DeepSpeed saved goes on in zerofit as it does in DeepSpeed, on other ranks and at another stage."""

import contextlib
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from tests.checkpoint.importing import runs
from tests.checkpoint.importing.runs import Run, two_groups
from tests.support.parity import assert_same_bits, assert_same_weights
from tests.support.ranks import Ranks
from tests.support.saved_runs import collect_warnings
from zerofit import CheckpointError
from zerofit.checkpoint.importing.conversion import import_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
MOMENTS = ("exp_avg", "exp_avg_sq")
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
ADAM = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-4, "betas": [0.8, 0.9]}
BF16 = {"bf16": {"enabled": True}}
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}}


def torchs(name, **options):
    return lambda model: getattr(torch.optim, name)(two_groups(model), **{"lr": 0.01} | options)


def configured(stage, name, params, scheduler=None, **changes):
    config = {"optimizer": {"type": name, "params": params}} | ({"scheduler": scheduler} if scheduler else {})
    return Run(stage, optimizer=None, scheduler=None, config=config, **changes)


def scheduled(name, **params):
    return configured(2, "AdamW", ADAM | {"torch_adam": True}, {"type": name, "params": params})


def with_a_frozen_and_an_empty_group(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": []}, {"params": trained[:2]}, {"params": trained[2:], "lr": 0.004}]
    return torch.optim.AdamW([*groups, {"params": model.frozen.parameters()}], lr=0.02, eps=1e-4)


def with_one_weight_alone(model):
    rest = [p for p in model.parameters() if p is not model.gain]
    return torch.optim.AdamW([{"params": [model.gain]}, {"params": rest}], lr=0.02, eps=1e-4)


class SignMomentum(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.01, "memory": 0.7})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                state.setdefault("trace", torch.zeros_like(parameter)).lerp_(parameter.grad, 1 - group["memory"])
                parameter.sub_(torch.tanh(state["trace"]), alpha=group["lr"] / state["count"])


EXACT = {
    **{f"stage {stage} on {ranks}": Run(stage, ranks) for stage in (0, 1, 2, 3) for ranks in (1, 2, 3)},
    **{f"stage {stage} before any step": Run(stage, saved_at=0) for stage in (0, 2, 3)},
    **{f"stage {stage} without frozen": Run(stage, exclude_frozen=True) for stage in (2, 3)},
    **{f"stage {stage} with ranks of only padding": Run(stage, 3, with_one_weight_alone) for stage in (2, 3)},
    "sub-groups": Run(3, 3, zero={"sub_group_size": 4}),
    "small weights not sharded": Run(3, zero={"stage3_param_persistence_threshold": 10}),
    "round robin": Run(2, 3, zero={"round_robin_gradients": True}),
    "aligned parameters": Run(2, 3, zero={"parameter_alignment": True}),
    "elastic": Run(2, 3, scheduler=None, zero={"elastic_checkpoint": True}),
    "legacy files": Run(3, config={"checkpoint": {"checkpoint_serialization": False}}),
    "groups that DeepSpeed drops": Run(3, 2, with_a_frozen_and_an_empty_group, scheduler=None),
    "an empty group with a scheduler": Run(
        2,
        optimizer=lambda model: torch.optim.SGD([{"params": []}, *two_groups(model)], lr=0.05, momentum=0.9),
        scheduler=partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: 0.8**step),
    ),
    "FusedAdam": configured(1, "AdamW", ADAM),
    "FusedAdam, coupled": configured(3, "Adam", ADAM | {"adam_w_mode": False}),
    "FusedAdam, uncorrected": configured(2, "Adam", ADAM | {"bias_correction": False}),
    "FusedAdam at stage 0": configured(0, "AdamW", ADAM),
    "DeepSpeedCPUAdam": configured(2, "Adam", ADAM, zero=OFFLOAD),
    "DeepSpeedCPUAdam in sub-groups": configured(3, "AdamW", ADAM, zero=OFFLOAD | {"sub_group_size": 9}),
    "DeepSpeedCPULion": configured(2, "Lion", {"lr": 0.01, "betas": [0.8, 0.9]}, zero=OFFLOAD),
    "DeepSpeedCPUAdagrad": configured(2, "Adagrad", {"lr": 0.02, "eps": 1e-4}, zero=OFFLOAD),
    "offloaded weights": configured(3, "AdamW", ADAM, zero=OFFLOAD | {"offload_param": {"device": "cpu"}}),
    "Adam": Run(2, optimizer=torchs("Adam", weight_decay=0.1, eps=1e-4)),
    "amsgrad": Run(3, optimizer=torchs("AdamW", amsgrad=True, eps=1e-4)),
    "SGD": Run(3, optimizer=runs.sgd),
    "SGD without state": Run(2, optimizer=torchs("SGD")),
    **{name: Run(2, optimizer=torchs(name, eps=1e-4)) for name in ("Adamax", "NAdam", "RAdam", "RMSprop", "Adadelta")},
    **{name: Run(3, optimizer=torchs(name)) for name in ("ASGD", "Rprop")},
    "Adagrad": configured(2, "Adagrad", {"lr": 0.02, "eps": 1e-4}),
    "Adafactor at stage 0": Run(0, optimizer=torchs("Adafactor")),
    "the script's own optimizer": Run(2, optimizer=lambda model: SignMomentum(two_groups(model))),
    "WarmupLR": scheduled("WarmupLR", warmup_min_lr=0.002, warmup_max_lr=0.02, warmup_num_steps=8),
    "WarmupDecayLR": scheduled("WarmupDecayLR", warmup_max_lr=0.02, warmup_num_steps=2, total_num_steps=9),
    "WarmupCosineLR": scheduled("WarmupCosineLR", warmup_num_steps=2, total_num_steps=9),
    "OneCycle": scheduled("OneCycle", cycle_min_lr=0.002, cycle_max_lr=0.02, cycle_first_step_size=4),
    "LRRangeTest": scheduled("LRRangeTest", lr_range_test_min_lr=0.002, lr_range_test_step_size=2),
    "torch's StepLR in the config": scheduled("StepLR", step_size=2, gamma=0.5).but(stage=0),
    "MultiStepLR": Run(2, scheduler=partial(lr_scheduler.MultiStepLR, milestones=[2, 4])),
    "OneCycleLR": Run(3, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.02, total_steps=10)),
    "SequentialLR": Run(
        2,
        scheduler=lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [2]
        ),
    ),
}


def saved_and_imported(deepspeed_ranks, run, folder, kinds=()):
    saved, ended = deepspeed_ranks(run.ranks).run(lambda _: runs.under_deepspeed(run, folder / "source", kinds))[0]
    import_checkpoint(folder / "source", folder / "imported")
    return saved, ended


def resumed(run, folder, kinds=()):
    engine, warnings = runs.start_zerofit(run, 2 if run.stage == 3 else 3), collect_warnings()
    engine.load_checkpoint(folder / "imported")
    assert not warnings
    loaded = runs.as_zerofit_reports(engine, kinds)
    runs.train(engine, run, range(run.saved_at, runs.STEPS))
    return loaded, runs.as_zerofit_reports(engine)


@pytest.mark.parametrize("case", EXACT)
def test_a_run_in_fp32_ends_as_under_deepspeed(deepspeed_ranks, ranks_of, tmp_path, case):
    run = EXACT[case]
    saved, ended = saved_and_imported(deepspeed_ranks, run, tmp_path)
    loaded, actual = ranks_of(3 if run.ranks == 1 else run.ranks - 1).run(lambda _: resumed(run, tmp_path))[0]
    assert_same_bits(loaded, saved)
    assert_same_weights(actual, ended)


HALF = {
    **{f"bf16 at stage {stage}": Run(stage, config=BF16) for stage in (1, 2, 3)},
    "the bf16 optimizer": Run(1, 3, config=BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    **{f"fp16 at stage {stage}": Run(stage, config=FP16, overflows_at=(1, 4)) for stage in (1, 2, 3)},
}


@pytest.mark.parametrize("case", HALF)
def test_a_run_in_16_bits_gets_its_fp32_state_and_its_loss_scale(deepspeed_ranks, ranks_of, tmp_path, case):
    run = HALF[case].but(optimizer=runs.adamw_in_one_group)
    saved, ended = saved_and_imported(deepspeed_ranks, run, tmp_path, MOMENTS)
    loaded, actual = ranks_of(run.ranks).run(lambda _: resumed(run, tmp_path, MOMENTS))[0]
    assert_same_bits(loaded, saved)
    assert_same_bits(actual.pop("counters"), ended.pop("counters"))
    # DeepSpeed sums gradients in 16 bits and zerofit in 32, so the steps agree to a few of bf16's roundings.
    moved = torch.cat([(ended[name] - saved[name]).flatten() for name in ended]).norm()
    assert torch.cat([(actual[name] - ended[name]).flatten() for name in ended]).norm() < 2**-6 * moved


@pytest.mark.parametrize("saved_at", [1, 2, 3])
def test_the_loss_scale_grows_at_the_same_steps(deepspeed_ranks, two, tmp_path, saved_at):
    run = Run(2, config=FP16, saved_at=saved_at, overflows_at=(0,))
    saved, ended = saved_and_imported(deepspeed_ranks, run, tmp_path)
    _, actual = two.run(lambda _: resumed(run, tmp_path))[0]
    assert ended["counters"][-1] > saved["counters"][-1]
    assert_same_bits(actual["counters"], ended["counters"])


REFUSED = {
    "stage 0 with bf16": Run(0, config=BF16),
    "it is Adafactor": Run(2, optimizer=torchs("Adafactor")),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_an_optimizer_that_cannot_be_converted_is_named(deepspeed_ranks, tmp_path, reason):
    run = REFUSED[reason]
    deepspeed_ranks(2).run(lambda _: runs.under_deepspeed(run, tmp_path / "source"))
    with pytest.raises(CheckpointError, match=f"{reason}.*--no-optimizer"):
        import_checkpoint(tmp_path / "source", tmp_path / "imported")
    assert import_checkpoint(tmp_path / "source", tmp_path / "imported", with_optimizer=False).folder.exists()


def a_pipeline():
    from deepspeed.pipe import PipelineModule

    return PipelineModule([torch.nn.Linear(3, 3) for _ in range(2)], num_stages=2, loss_fn=torch.nn.MSELoss())


def experts():
    from deepspeed.moe.layer import MoE

    return MoE(3, torch.nn.Linear(3, 3), num_experts=2)


@pytest.mark.parametrize(("build", "kind"), [(a_pipeline, "pipeline parallelism"), (experts, "a mixture of experts")])
def test_a_model_that_is_split_over_ranks_is_refused_by_name(tmp_path, build, kind):
    def save(_rank):
        import deepspeed

        deepspeed.init_distributed("gloo")
        model = build()
        config = {"train_micro_batch_size_per_gpu": 1}
        engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters()), config=config)[0]
        engine.save_checkpoint(str(tmp_path / "source"))

    # DeepSpeed keeps such a model's groups for good, so it gets processes of its own.
    with contextlib.closing(Ranks(2, runs.use_deepspeed, bare=True)) as pool:
        pool.run(save)
    with pytest.raises(CheckpointError, match=f"was saved with {kind}"):
        import_checkpoint(tmp_path / "source", tmp_path / "imported")
