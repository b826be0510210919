"""A step's backward passes: those of `engine.backward`, and those that a plain `loss.backward()` starts."""

import functools
import logging
import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.config import Config
from zerofit.engine.data import batches
from zerofit.engine.progress import Progress
from zerofit.errors import RankError, ZerofitError
from zerofit.integrations.hugging_face.sequence_plan import modes_with_chunks
from zerofit.phases import Phases
from zerofit.zero.model import ShardedModel, Weighting

_log = logging.getLogger("zerofit")


class _Stopped(RankError):
    """Stands for the error that stopped a plain backward pass, which only the script has seen. As a RankError it is
    not sent to the other ranks: by now the script may have dealt with it, and if not, the step tells them."""


class BackwardPasses:
    """Owns the losses since the last step, and knows whether a pass is the last before the next."""

    def __init__(self, model: ShardedModel, progress: Progress, phases: Phases, config: Config) -> None:
        self._model, self._progress, self._phases = model, progress, phases
        self._counts = config.managed_gradient_accumulation
        shape = model.mesh.shape
        self._ranks_factor = shape.batches if config.gradient_allreduce_op == "sum" else 1
        self._ranks_factor *= shape.sequence_size if modes_with_chunks(model.table.module) else 1
        self.boundary: bool | None = None
        """The script's word on whether the next step updates. None goes by the count."""
        self.syncs = True
        self.losses_are_known = True
        """False after a plain backward pass, which the engine sees only from the inside."""
        self._losses: list[Tensor] = []
        self._was_stopped = False
        # The hooks on the parameters must not keep an engine alive that the script has dropped.
        model.reducer.on_plain_backward = functools.partial(_begin_plain, weakref.ref(self))

    def is_boundary(self) -> bool:
        counted = self._progress.micro_steps + 1 >= self._progress.accumulation
        return (counted or not self._counts) if self.boundary is None else self.boundary

    def is_last(self) -> bool:
        """Whether a pass that begins now is known to be the last before an update."""
        return self.is_boundary() and (self._counts or self.boundary is not None)

    def begin(self) -> None:
        self._model.world.sequencer.autograd_pass.end_if_failed()
        if not self._progress.begin_backward():
            self._model.reducer.clear()
            if not self._model.world.rank:
                _log.warning("zerofit: the checkpoint was saved between backward() and step(). That step begins again.")

    def run(self, loss: Tensor, weight: Tensor | float, before_step: bool, retain_graph: bool = False) -> None:
        with self.passing(before_step):
            self.weighted(loss, weight).backward(retain_graph=retain_graph)

    def weighted(self, loss: Tensor, weight: Tensor | float) -> Tensor:
        batches.check_loss(loss)
        return _widened(loss) * (weight * (self._progress.scaler.scale * self._ranks_factor))

    @contextmanager
    def passing(self, before_step: bool, weight: float | None = None) -> Iterator[None]:
        self._progress.loaders.note_backward()
        with (
            self._phases.during("backward"),
            self._model.backward(before_step=before_step and self.syncs, weight=weight),
        ):
            yield

    def note_loss(self, loss: Tensor, weight: float) -> None:
        self._losses.append(loss.detach().reshape(()).to(self._model.world.device, torch.float64) * weight)

    def take_weighting(self) -> Weighting:
        """For a step. A loss that is not known is NaN, and so is the mean on all ranks."""
        self._model.world.sequencer.autograd_pass.end_if_failed()
        if self._was_stopped:
            error = ZerofitError(
                "An error stopped a loss.backward() of this step, so the engine has a part of its gradient, which "
                "only engine.zero_grad() drops. After such an error, call that on every rank."
            )
            self._model.control.report_failure(error)
            raise error
        one = torch.ones((), dtype=torch.float64, device=self._model.world.device)
        return Weighting(one, sum(self._losses, one * (0 if self.losses_are_known else math.nan)))

    def forget(self) -> None:
        self._model.world.sequencer.autograd_pass.end_if_failed()
        self._losses.clear()
        self.losses_are_known, self._was_stopped = True, False

    # Passes that the script starts itself

    def scale(self, loss: Tensor) -> Tensor:
        batches.check_loss(loss)
        scaled = _widened(loss) * self._progress.scaler.scale
        scaled.register_hook(functools.partial(self._before_scaled, loss.detach()))
        return scaled

    def _before_scaled(self, loss: Tensor, gradient: Tensor) -> Tensor:
        if not torch_internals.is_whole_backward():  # such as torch.autograd.grad, for a penalty
            return gradient
        reducer, weight = self._model.reducer, 1 / self._progress.accumulation
        if not reducer.is_receiving:
            self._model.world.sequencer.autograd_pass.enter(self._plain(None))
        self.note_loss(loss, weight)
        # In a sum of scaled losses, the pass has the scale of the engine whose loss came first.
        return gradient * (weight * self._ranks_factor / reducer.rescale_factor)

    def begin_plain(self) -> None:
        if self._progress.scaler.enabled and self._model.updater:
            raise ZerofitError(
                "loss.backward() was called without the loss scale, which fp16 needs. Call engine.backward(loss), or "
                "engine.scale(loss).backward()."
            )
        self._model.world.sequencer.autograd_pass.enter(self._plain(self._ranks_factor / self._progress.accumulation))
        self.losses_are_known = False

    @contextmanager
    def _plain(self, weight: float | None) -> Iterator[None]:
        self.begin()
        with suppress(_Stopped), self.passing(self.is_last(), weight):
            yield
            if self._model.world.sequencer.autograd_pass.has_failed:
                self._was_stopped = True
                raise _Stopped("an error stopped loss.backward()")


def _begin_plain(passes: "weakref.ref[BackwardPasses]") -> None:
    if not (alive := passes()):
        raise ZerofitError(
            "A parameter got a gradient, but its engine is gone. Keep the engine, or call its destroy()."
        )
    alive.begin_plain()


def _widened(loss: Tensor) -> Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32))
