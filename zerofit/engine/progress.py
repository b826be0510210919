"""How far a run has come."""

import logging
from dataclasses import dataclass, field
from typing import Any

from zerofit.engine.data.positions import LoaderPositions
from zerofit.engine.step.precision import LossScaler

_log = logging.getLogger("zerofit")


@dataclass
class Progress:
    scaler: LossScaler
    accumulation: int
    global_steps: int = 0
    skipped_steps: int = 0
    micro_steps: int = 0
    grad_norm: float | None = None
    loss: float | None = None
    loaders: LoaderPositions = field(default_factory=LoaderPositions)

    def state_dict(self) -> dict[str, Any]:
        counters = ("global_steps", "skipped_steps", "micro_steps", "accumulation", "grad_norm")
        parts = {"loss_scaler": self.scaler.state_dict(), "loaders": self.loaders.state_dict()}
        return {name: getattr(self, name) for name in counters} | parts

    def load_state_dict(self, saved: dict[str, Any], *, with_gradients: bool) -> None:
        self.global_steps, self.skipped_steps = saved["global_steps"], saved["skipped_steps"]
        self.grad_norm, self.micro_steps = saved["grad_norm"], 0
        self.loaders.load_state_dict(saved["loaders"])
        if not with_gradients:
            return
        self.scaler.load_state_dict(saved["loss_scaler"])
        self.micro_steps, rest = divmod(saved["micro_steps"] * self.accumulation, saved["accumulation"])
        if rest:
            _log.warning(
                "zerofit: the checkpoint was saved after %s of a step's %s micro-batches, and this run has %s. "
                "So its first step takes a little more than one batch.",
                *(saved["micro_steps"], saved["accumulation"], self.accumulation),
            )
