"""A Trainer saves under DeepSpeed, and resumes under zerofit."""

import pytest
import torch

from tests.compat.test_trainer import HOST, base, config, run  # noqa: F401
from tests.support.parity import assert_same_weights
from zerofit.checkpoint.importing.conversion import import_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto")}}
WARM_UP = dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto")
SCHEDULER = {"scheduler": {"type": "WarmupDecayLR", "params": WARM_UP}}
CASES = {
    "stage 1": (config(1, **SIZES), {}),
    "stage 2, offload": (config(2, offload_optimizer=HOST, **SIZES), {}),
    "stage 3": (config(3), {}),
    "stage 2, the config's optimizer": (config(2, **SIZES) | OPTIMIZER, {}),
    "stage 3, the config's optimizer and schedule": (config(3) | OPTIMIZER | SCHEDULER, {}),
    "stage 1, LoRA": (config(1, **SIZES), {"lora": True}),
    "stage 3, LoRA": (config(3), {"lora": True}),
}


@pytest.mark.parametrize("case", CASES)
def test_trainer_ends_as_under_deepspeed(deepspeed_ranks, aliased, base, tmp_path, case):  # noqa: F811
    settings, options = CASES[case]
    options = options | {"predicts": False, "save_strategy": "steps", "save_steps": 2}
    expected, _ = deepspeed_ranks(2).run(lambda _: run(base, tmp_path / "theirs", settings, 2, **options))
    import_checkpoint(tmp_path / "theirs" / "checkpoint-2", imported := tmp_path / "imported")
    (actual,) = aliased(1).run(lambda _: run(base, tmp_path / "ours", settings, 1, resume=str(imported), **options))
    # DeepSpeed's file has a tied weight under both its names.
    assert_same_weights(actual, {name: expected[name] for name in actual})
    assert set(expected) - set(actual) <= {"lm_head.weight"}
    assert actual["logged"].shape == torch.Size([4, 3])
