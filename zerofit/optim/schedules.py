"""DeepSpeed's five schedules, as functions of the number of updates made so far."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from zerofit.config import optimizers as sections
from zerofit.errors import ConfigError

PerGroup = Callable[[str], Any]
"""Gives a setting's value for one parameter group. "lr" is the rate that the optimizer began with."""

DEEPSPEEDS_POSITION = "last_batch_iteration"
"""The whole state of DeepSpeed's own schedules: the number of updates so far, less one."""


def _warm_up(get: PerGroup, updates: int) -> float:
    """The share of the warm-up that is done. As in DeepSpeed, the first two updates both see none."""
    length = max(2, get("warmup_num_steps"))
    if updates > length or not updates:
        return min(updates, 1)
    return math.log(updates, length) if get("warmup_type") == "log" else (updates - 1) / length


def _between(low: float, high: float, share: float) -> float:
    return low + (high - low) * share


def _warmup_lr(get: PerGroup, updates: int) -> float:
    peak = get("lr") if get("warmup_max_lr") is None else get("warmup_max_lr")
    return _between(get("warmup_min_lr"), peak, _warm_up(get, updates))


def _decay_progress(get: PerGroup, updates: int) -> float:
    warm_up = max(2, get("warmup_num_steps"))
    return (updates - warm_up) / max(1, get("total_num_steps") - warm_up)


def _warmup_decay_lr(get: PerGroup, updates: int) -> float:
    if _decay_progress(get, updates) <= 0:
        return _warmup_lr(get, updates)
    left = 0 if updates > get("total_num_steps") else 1 - _decay_progress(get, updates - 1)
    return _between(get("warmup_min_lr"), _warmup_lr(get, updates), left)


def _warmup_cosine_lr(get: PerGroup, updates: int) -> float:
    progress = min(_decay_progress(get, updates), 1)
    if progress > 0:
        return get("lr") * _between(get("cos_min_ratio"), 1, math.cos(progress * math.pi / 2) ** 2)
    return get("lr") * _between(get("warmup_min_ratio"), 1, _warm_up(get, updates)) if updates else 0.0


def _cycle(get: PerGroup, updates: int) -> tuple[float, float]:
    """The height in the cycle, from 0 to 1, and the units of decay since its end."""
    up, up_stairs = get("cycle_first_step_size"), get("cycle_first_stair_count")
    down = up if get("cycle_second_step_size") is None else get("cycle_second_step_size")
    down_stairs = up_stairs if get("cycle_second_stair_count") is None else get("cycle_second_stair_count")
    if updates >= up + down:
        return 0.0, (updates - up - down) / (get("decay_step_size") or math.inf)
    steps, length, stairs = (updates, up, up_stairs) if updates <= up else (up + down - updates, down, down_stairs)
    return (steps * stairs // length / stairs if stairs else steps / length), 0.0


def _one_cycle_lr(get: PerGroup, updates: int) -> float:
    height, decay = _cycle(get, updates)
    return _between(get("cycle_min_lr"), get("cycle_max_lr"), height) / (1 + get("decay_lr_rate") * decay)


def _one_cycle_betas(get: PerGroup, updates: int) -> tuple[float, float]:
    height, decay = _cycle(get, updates)
    # As in DeepSpeed, the very first update has the peak's momentum.
    momentum = _between(get("cycle_max_mom"), get("cycle_min_mom"), height if updates else 1)
    return momentum * (1 + get("decay_mom_rate") * decay), 0.99


def _range_test_lr(get: PerGroup, updates: int) -> float:
    size = get("lr_range_test_step_size")
    intervals = updates // size if get("lr_range_test_staircase") else updates / size
    return get("lr_range_test_min_lr") * (1 + get("lr_range_test_step_rate") * intervals)


_RATES = {
    "WarmupLR": _warmup_lr,
    "WarmupDecayLR": _warmup_decay_lr,
    "WarmupCosineLR": _warmup_cosine_lr,
    "OneCycle": _one_cycle_lr,
    "LRRangeTest": _range_test_lr,
}


class Schedule(LRScheduler):
    def __init__(self, optimizer: Optimizer, config: sections.SchedulerConfig) -> None:
        self.type = config.type
        self.settings = config.params.model_dump()
        super().__init__(optimizer)

    def state_dict(self) -> dict[str, Any]:
        """Only the position, so that a resumed run follows its own config."""
        return {"last_epoch": self.last_epoch}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        is_deepspeeds = DEEPSPEEDS_POSITION in state_dict
        self.last_epoch = state_dict[DEEPSPEEDS_POSITION] + 1 if is_deepspeeds else state_dict["last_epoch"]
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            if isinstance(group["lr"], Tensor):  # as torchao's optimizers need it
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def _settings_of(self, index: int) -> PerGroup:
        groups = self.optimizer.param_groups

        def get(name: str) -> Any:
            if name == "lr":
                return groups[index].setdefault("initial_lr", groups[index]["lr"])
            value = self.settings[name]
            if isinstance(value, tuple | list) and len(value) != len(groups):
                raise ConfigError(
                    f"scheduler.params.{name} has {len(value)} values, but the optimizer has {len(groups)} "
                    "parameter groups. Give one number, or one for each group."
                )
            return value[index] if isinstance(value, tuple | list) else value

        return get

    def get_lr(self) -> list[Any]:
        rates = []
        for index, group in enumerate(self.optimizer.param_groups):
            get = self._settings_of(index)
            rates.append(_RATES[self.type](get, self.last_epoch))
            if self.settings.get("cycle_momentum") and "betas" in group:
                group["betas"] = _one_cycle_betas(get, self.last_epoch)
        return rates
