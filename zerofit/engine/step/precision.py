"""The number formats of the forward pass, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from zerofit import torch_internals
from zerofit.config import Config
from zerofit.config.precision import Fp16Config
from zerofit.integrations.hugging_face.weights import modules_kept_in_fp32

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def compute_dtype(config: Config) -> torch.dtype | None:
    if config.bf16.enabled:
        return torch.bfloat16
    return torch.float16 if config.fp16.enabled else None


def kept_in_fp32(config: Config, model: torch.nn.Module) -> tuple[str, ...]:
    """Name patterns: the config's, or else the model's own."""
    if not compute_dtype(config):
        return ()
    parts = config.data_types.keep_in_fp32_modules
    if parts is None:
        parts = modules_kept_in_fp32(model, fp16=config.fp16.enabled)
    return tuple(f"*{part}*" for part in parts)


def autocast(config: Config, device: torch.device) -> AbstractContextManager[Any]:
    section = config.torch_autocast
    return torch.autocast(device.type, DTYPES[section.dtype]) if section.enabled else nullcontext()


def cast_inputs(config: Config, inputs: Any) -> Any:
    if not any(section.enabled and section.auto_cast for section in (config.fp16, config.bf16)):
        return inputs
    dtype = compute_dtype(config)
    return torch_internals.tree_map(
        lambda value: value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value,
        inputs,
    )


class LossScaler:
    """DeepSpeed's rules. Without fp16 the scale is 1 for good."""

    def __init__(self, config: Config) -> None:
        self._settings: Fp16Config = config.fp16
        self.enabled = config.fp16.enabled or (config.torch_autocast.enabled and config.torch_autocast.dtype == "fp16")
        self._dynamic = self.enabled and not config.fp16.loss_scale
        self.scale = (config.fp16.loss_scale or 2.0**config.fp16.initial_scale_power) if self.enabled else 1.0
        self.overflows_left = config.fp16.hysteresis
        self.good_steps = 0

    @property
    def can_shrink(self) -> bool:
        return self._dynamic and self.scale > self._settings.min_loss_scale

    def state_dict(self) -> dict[str, Any]:
        names = ("scale", "overflows_left", "good_steps")
        return {"dynamic": self._dynamic} | {name: getattr(self, name) for name in names}

    def scale_after_loading(self, saved: dict[str, Any]) -> float:
        return float(saved["scale"] if self._dynamic and saved["dynamic"] else self.scale)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        if self._dynamic and saved["dynamic"]:
            self.scale = saved["scale"]
            self.overflows_left, self.good_steps = saved["overflows_left"], saved["good_steps"]

    def record(self, *, overflow: bool) -> None:
        settings = self._settings
        if not self._dynamic:
            return
        if overflow:
            self.good_steps = 0
            if self.overflows_left > 1:
                self.overflows_left -= 1
            else:
                self.scale = max(self.scale / 2, settings.min_loss_scale)
            return
        window_passed = self.good_steps and not self.good_steps % settings.loss_scale_window
        self.good_steps += 1
        if window_passed or settings.consecutive_hysteresis:
            self.overflows_left = settings.hysteresis
        if window_passed:
            self.scale *= 2
