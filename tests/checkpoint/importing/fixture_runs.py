"""The runs whose checkpoints, as DeepSpeed 0.20.3 wrote them, are in fixtures/."""

import torch

from tests.checkpoint.importing import runs
from tests.checkpoint.importing.runs import Run
from tests.compat.test_trainer import config, run
from tests.integrations.test_transformers import llama

MOMENTS = ("exp_avg", "exp_avg_sq")
_ADAM = {"lr": 0.02, "weight_decay": 0.1, "eps": 1e-4}
_WARM_UP = {"warmup_min_lr": 0.0, "warmup_max_lr": 0.02, "warmup_num_steps": 8, "warmup_type": "linear"}

RUNS = {
    "stage-0": Run(0, 1, None, None, {"optimizer": {"type": "AdamW", "params": _ADAM}}),
    "stage-1-sgd-legacy-files": Run(1, 1, runs.sgd, config={"checkpoint": {"checkpoint_serialization": False}}),
    "stage-2": Run(2, 3, zero={"round_robin_gradients": True, "parameter_alignment": True}),
    "stage-2-offload": Run(
        2,
        optimizer=None,
        scheduler=None,
        config={
            "optimizer": {"type": "Adam", "params": _ADAM | {"adam_w_mode": False}},
            "scheduler": {"type": "WarmupLR", "params": _WARM_UP},
        },
        zero={"offload_optimizer": {"device": "cpu"}},
    ),
    "stage-3": Run(3, 3, zero={"sub_group_size": 12}),
    "stage-3-without-frozen": Run(3, 1, exclude_frozen=True),
    "stage-2-fp16": Run(
        2,
        optimizer=runs.adamw_in_one_group,
        config={"fp16": {"enabled": True, "initial_scale_power": 6, "loss_scale_window": 2}},
        overflows_at=(0, 1),
    ),
}
# Where a config made the optimizer, the same in plain PyTorch. WarmupLR's first two updates both have the least rate.
IN_PLAIN_PYTORCH = {
    "stage-0": Run(0, 1, lambda model: torch.optim.AdamW(model.parameters(), **_ADAM), None),
    "stage-2-offload": Run(
        0,
        optimizer=lambda model: torch.optim.Adam(model.parameters(), **_ADAM),
        scheduler=lambda optimizer: torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(step - 1, 0) / 8),
    ),
}
TRAINER_SETTINGS = config(3)


def lora_run(folder, settings=None, **options):
    """A Trainer's run, from weights that do not depend on how transformers draws them."""
    with torch.device("cpu"):
        model = llama(tie_word_embeddings=True, num_hidden_layers=1)
        for index, parameter in enumerate(model.parameters()):
            parameter.detach().normal_(std=0.3, generator=torch.Generator().manual_seed(index))
    return run(model, folder, settings, lora=True, predicts=False, **options)
