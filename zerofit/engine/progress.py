"""How far a run has come."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

from zerofit.engine.batching import Batching
from zerofit.engine.data.positions import LoaderPositions
from zerofit.engine.step.precision import LossScaler
from zerofit.errors import ZerofitError

_log = logging.getLogger("zerofit")


@dataclass
class Progress:
    BETWEEN_STEPS: ClassVar[dict[str, Any]] = {"micro_steps": 0, "lacks_step": False}

    scaler: LossScaler
    batching: Batching
    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    micro_steps: int = 0
    grad_norm: float | None = None
    loss: float | None = None
    loaders: LoaderPositions = field(default_factory=LoaderPositions)
    has_run_forward: bool = False
    """Whether a forward pass with gradients has begun since the last call of `step`."""
    awaits_step: bool = False
    """Whether a backward pass has begun since the last call of `step`."""
    _has_several_backwards: bool = False
    """Whether the script ever runs more than one between two such calls."""
    finish_loaded_step: Callable[[], None] | None = None
    """Only just after loading a checkpoint that was saved between a backward pass and its call of `step`."""

    @property
    def accumulation(self) -> int:
        return self.batching.sizes.accumulation

    def resize_batch(self, micro: int, accumulation: int) -> None:
        if self.micro_steps:
            raise ZerofitError("The batch size can change only between two optimizer steps. Finish this one first.")
        self.batching.resize(micro, accumulation)

    def count_step(self, *, skipped: bool) -> None:
        self.global_steps += 1
        self.global_samples += self.batching.sizes.total or 0
        self.skipped_steps += skipped

    def before_step_call(self) -> None:
        if self.finish_loaded_step:
            self.finish_loaded_step()

    def begin_step(self) -> None:
        self.micro_steps = 0
        self.end_micro_step()

    def end_micro_step(self) -> None:
        self.has_run_forward, self.awaits_step, self.finish_loaded_step = False, False, None

    def note_zero_grad(self) -> None:
        if self.finish_loaded_step:
            self.begin_step()
        self.awaits_step = False

    def begin_backward(self) -> bool:
        """False if the gradient so far must be dropped: it was saved before its call of `step`, which the resumed
        script has not made. It would be added to the next one."""
        is_stale = self.finish_loaded_step is not None
        if is_stale:
            self.begin_step()
        self._has_several_backwards |= self.awaits_step
        self.awaits_step = True
        return not is_stale

    def state_dict(self) -> dict[str, Any]:
        counters = ("global_steps", "global_samples", "skipped_steps", "micro_steps", "accumulation", "grad_norm")
        parts = {"loss_scaler": self.scaler.state_dict(), "loaders": self.loaders.state_dict()}
        lacks_step = self.awaits_step and not self._has_several_backwards
        return {name: getattr(self, name) for name in counters} | parts | {"lacks_step": lacks_step}

    def load_state_dict(self, saved: dict[str, Any], *, with_gradients: bool) -> None:
        self.global_steps, self.skipped_steps = saved["global_steps"], saved["skipped_steps"]
        self.global_samples = saved.get("global_samples") or self.global_steps * (self.batching.sizes.total or 0)
        self.grad_norm, self.micro_steps = saved["grad_norm"], 0
        self.loaders.load_state_dict(saved["loaders"])
        if not with_gradients:
            return
        self.scaler.load_state_dict(saved["loss_scaler"])
        self.awaits_step = saved.get("lacks_step", False)
        self.micro_steps, rest = divmod(saved["micro_steps"] * self.accumulation, saved["accumulation"])
        if rest:
            _log.warning(
                "zerofit: the checkpoint was saved after %s of a step's %s micro-batches, and this run has %s. "
                "So its first step takes a little more than one batch.",
                *(saved["micro_steps"], saved["accumulation"], self.accumulation),
            )
