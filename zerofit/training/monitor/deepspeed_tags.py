"""DeepSpeed's names for a step's figures, which its users' dashboards plot against the number of samples."""

from collections.abc import Mapping

from zerofit.engine import Engine
from zerofit.errors import ConfigError

_PREFIX = "Train/Samples/"
_TIMERS = {
    "forward": "elapsed_time_ms_forward",
    "backward": "elapsed_time_ms_backward",
    "update": "elapsed_time_ms_step",
}
TAGS = frozenset(_PREFIX + name for name in ("train_loss", "lr", "loss_scale", *_TIMERS.values()))


def points_of(
    engine: Engine, record: Mapping[str, float], phase_seconds: Mapping[str, float]
) -> list[tuple[int, dict[str, float]]]:
    """Each with its number of samples. DeepSpeed counts a step's samples after it has written that step's loss."""
    try:
        batch = engine.train_batch_size()
    except ConfigError:  # unlike DeepSpeed's, a config need not give one
        return []
    samples, after = engine.global_samples, {"lr": record["lr"]}
    if engine.config.fp16.enabled:
        after["loss_scale"] = record["loss_scale"]
    if engine.config.wall_clock_breakdown and phase_seconds:
        after |= {name: 1000 * phase_seconds.get(phase, 0) for phase, name in _TIMERS.items()}
    before = [(samples - batch, {f"{_PREFIX}train_loss": record["loss"]})] if "loss" in record else []
    return [*before, (samples, {_PREFIX + name: value for name, value in after.items()})]
