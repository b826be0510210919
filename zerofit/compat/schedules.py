"""DeepSpeed's schedules as classes, for scripts that make one themselves."""

from typing import Any, ClassVar

from torch.optim import Optimizer

from zerofit.compat.optimizers import by_name
from zerofit.config.loading import validate
from zerofit.config.optimizers import SchedulerConfig
from zerofit.optim.schedules import Schedule

VALID_LR_SCHEDULES = list(SchedulerConfig.TYPES)


class _Named(Schedule):
    _ORDER: ClassVar[str]

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        name = next(cls.__name__ for cls in type(self).__mro__ if cls.__name__ in VALID_LR_SCHEDULES)
        params = by_name(f"{self._ORDER} last_batch_iteration", args, kwargs)
        section = validate({"scheduler": {"type": name, "params": params}}, name).scheduler
        assert section
        super().__init__(optimizer, section)


class WarmupLR(_Named):
    _ORDER = "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type"


class WarmupDecayLR(_Named):
    _ORDER = f"total_num_steps {WarmupLR._ORDER}"


class WarmupCosineLR(_Named):
    _ORDER = "total_num_steps warmup_min_ratio warmup_num_steps cos_min_ratio warmup_type"


class OneCycle(_Named):
    _ORDER = """cycle_min_lr cycle_max_lr decay_lr_rate cycle_first_step_size cycle_second_step_size
        cycle_first_stair_count cycle_second_stair_count decay_step_size cycle_momentum cycle_min_mom cycle_max_mom
        decay_mom_rate"""


class LRRangeTest(_Named):
    _ORDER = "lr_range_test_min_lr lr_range_test_step_size lr_range_test_step_rate lr_range_test_staircase"
