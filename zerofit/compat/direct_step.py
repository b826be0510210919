"""`optimizer.step()`, which DeepSpeed's wrapper around the optimizer allows, and Lightning Fabric calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from zerofit import torch_internals
from zerofit.engine import Engine
from zerofit.engine.engine import insides_of
from zerofit.errors import ZerofitError


def allowing_direct_steps(engine: Engine, engine_step: Callable[[], None]) -> AbstractContextManager[None]:
    """Such a step updates the weights. As in PyTorch, it leaves the scheduler to the script."""
    optimizer, updater = engine.optimizer, insides_of(engine).model.updater
    if not optimizer or not updater or torch_internals.has_replaced_step(optimizer):
        return nullcontext()

    def step(own_step: Callable[[], Any], closure: Callable[[], Any] | None = None) -> Any:
        if any(stepper.is_stepping for stepper in updater.steppers):
            return own_step()
        # DeepSpeed would update at each call, and a script may count on one update for all the micro-batches.
        if engine.gradient_accumulation_steps() > 1 or not engine.is_gradient_accumulation_boundary():
            raise ZerofitError(
                "optimizer.step() was called while the engine accumulates gradients. Call engine.step(), or leave "
                "gradient_accumulation_steps at 1 and run several backward passes before each optimizer.step()."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        scheduler, engine.lr_scheduler = engine.lr_scheduler, None
        try:
            engine_step()
        finally:
            engine.lr_scheduler = scheduler
        return loss

    return torch_internals.wrapping_step(optimizer, step)
