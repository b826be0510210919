"""The expected rates are worked out by hand from DeepSpeed's documented behaviour."""

import pytest
import torch

from zerofit import ConfigError
from zerofit.config import load_config
from zerofit.optim.schedules import Schedule

CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 4, "cycle_second_step_size": 2}
RANGE_TEST = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 3}
LINEAR = {"warmup_num_steps": 2, "warmup_type": "linear"}


def seen_by_updates(kind, params, updates, key="lr"):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr} for lr in (2.0, 4.0)]
    optimizer = torch.optim.AdamW(groups)
    schedule = Schedule(optimizer, load_config({"scheduler": {"type": kind, "params": params}}).scheduler)
    seen = []
    for _ in range(updates):
        seen.append([group[key] for group in optimizer.param_groups])
        optimizer.step()
        schedule.step()
    return seen


@pytest.mark.parametrize(
    ("kind", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_max_lr": 1}, [0, 0, 0.5, 0.79248, 1, 1]),
        ("WarmupLR", {"warmup_num_steps": 4, "warmup_type": "linear"}, [0, 0, 0.5, 1, 1.5, 2, 2]),
        ("WarmupLR", {"warmup_num_steps": 0, "warmup_min_lr": 1}, [1, 1, 2, 2]),
        ("WarmupDecayLR", {**LINEAR, "warmup_max_lr": 4, "total_num_steps": 6}, [0, 0, 2, 4, 3, 2, 1, 0, 0]),
        ("WarmupCosineLR", {**LINEAR, "total_num_steps": 5, "cos_min_ratio": 0.5}, [0, 0, 1, 1.75, 1.25, 1, 1]),
        ("OneCycle", CYCLE, [1, 1.5, 2, 2.5, 3, 2, 1, 1]),
        ("OneCycle", {**CYCLE, "cycle_first_stair_count": 2}, [1, 1, 2, 2, 3, 2, 1]),
        ("OneCycle", {**CYCLE, "decay_step_size": 2, "decay_lr_rate": 2}, [1, 1.5, 2, 2.5, 3, 2, 1, 1 / 2, 1 / 3]),
        ("LRRangeTest", RANGE_TEST, [1, 2.5, 4, 5.5]),
        ("LRRangeTest", {**RANGE_TEST, "lr_range_test_staircase": True}, [1, 1, 4, 4, 7]),
    ],
)
def test_rates(kind, params, rates):
    assert [first for first, _ in seen_by_updates(kind, params, len(rates))] == pytest.approx(rates, abs=1e-5)


def test_one_cycle_moves_momentum_against_the_rate():
    betas = [first[0] for first, _ in seen_by_updates("OneCycle", CYCLE, 7, "betas")]
    assert betas == pytest.approx([0.8, 0.875, 0.85, 0.825, 0.8, 0.85, 0.9])


def test_each_group_has_its_own_rate():
    assert seen_by_updates("WarmupLR", LINEAR, 4)[-1] == [2, 4]
    assert seen_by_updates("WarmupLR", {**LINEAR, "warmup_max_lr": [5, 6]}, 4)[-1] == [5, 6]
    with pytest.raises(ConfigError, match="has 3 values, but the optimizer has 2"):
        seen_by_updates("WarmupLR", {"warmup_max_lr": [5, 6, 7]}, 1)
