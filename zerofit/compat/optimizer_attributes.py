"""What scripts look for on DeepSpeed's wrapper around the optimizer. Here it lies on the optimizer itself."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zerofit.engine import Engine
from zerofit.engine.engine import insides_of
from zerofit.zero.model import ShardedModel


class _ModuleHooks:
    """The handle of all hooks that gather weights. TRL takes them off while it generates from gathered weights."""

    def __init__(self, model: ShardedModel) -> None:
        self._model, self._pause = model, ExitStack()

    def remove(self) -> None:
        if self._model.triggers:
            self._pause.enter_context(self._model.triggers.paused())

    def put_back(self) -> None:
        self._pause.close()


class OptimizerAttributes:
    def __init__(self, engine: Engine) -> None:
        assert engine.optimizer
        self._engine, self._attributes = engine, vars(engine.optimizer)
        self._hooks = _ModuleHooks(insides_of(engine).model)
        added = {
            "module": engine.module,
            "forward_hooks": [self._hooks],
            "backward_hooks": [],  # they lie on the graph that a forward pass makes
            "_register_deepspeed_module": self._register_hooks,
            "check_overflow": self._check_overflow,
            "clip_grad": engine.config.gradient_clipping,
            "dynamic_loss_scale": engine.config.fp16.enabled and not engine.config.fp16.loss_scale,
        }
        self._names = [name for name in added if not hasattr(engine.optimizer, name)]
        self._attributes.update({name: added[name] for name in self._names})
        self.note_step(overflow=False)

    def note_step(self, *, overflow: bool) -> None:
        scale = self._engine.loss_scale
        self._attributes.update(overflow=overflow, cur_scale=scale, loss_scale=scale)

    def _register_hooks(self, _module: nn.Module) -> None:
        self._hooks.put_back()
        self._attributes["forward_hooks"] = [self._hooks]

    def _check_overflow(self, *_: Any, **__: Any) -> bool:
        """On every rank, between backward and step."""
        gradients = [each.grad for each in self._engine.module.parameters() if each.grad is not None]
        self._attributes["overflow"] = overflow = not torch.nn.utils.get_total_norm(gradients).isfinite()
        return overflow

    def remove(self) -> None:
        """The optimizer may go on to another engine."""
        self._hooks.put_back()
        while self._names:
            self._attributes.pop(self._names.pop(), None)
