"""This rank's stage of a pipeline: what makes the model run only that stage's blocks."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import torch

from zerofit import torch_internals
from zerofit.config import Config
from zerofit.errors import ZerofitError
from zerofit.parallel.pipeline.absent import AbsentWeights, Origin
from zerofit.parallel.pipeline.stage_pass import StagePass, Surroundings
from zerofit.parallel.pipeline.weight_gradients import WeightGradients
from zerofit.zero.hooks import ModuleHook, WrappedMethod
from zerofit.zero.model import ShardedModel
from zerofit.zero.registry import Registry


def refuse_outside_batch(call: str) -> NoReturn:
    raise ZerofitError(
        f"{call} cannot be used with pipeline.stages, since the stages must have several micro-batches at once. On the "
        "engine of zerofit.initialize, use train_batch(batch, loss_fn), eval_batch() or zerofit.fit. For Trainer, "
        "Lightning or generation, remove the `pipeline` section and use ZeRO stage 3; checkpoints load either way."
    )


def _refuse_other_engine(*_: Any) -> NoReturn:
    raise ZerofitError(
        "The loss_fn of a pipeline calls another engine, which needs all ranks at once, but the stages run it at "
        "different times. Run that engine before engine.train_batch(), and put its results in the batch."
    )


class Stage:
    """Owns the guard on the other stages' weights, and the hook that refuses a call of the model outside a pass."""

    def __init__(
        self, model: ShardedModel, config: Config, around: Surroundings, weight_gradients: WeightGradients | None
    ) -> None:
        self.model, self.config, self.around, self.weight_gradients = model, config, around, weight_gradients
        self._pass: StagePass | None = None
        table = model.table
        named = ((weight, table.ref_under(weight)) for weight in (*table.refs, *table.packed))
        self._absent = AbsentWeights(
            {weight: Origin((ref.name,), ref.flat.plan.stages[0], True) for weight, ref in named if ref.flat.is_absent}
        )
        self._hook = table.module.register_forward_pre_hook(ModuleHook(self._check_call, boundary=True), prepend=True)
        model.world.link.ranks_per_stage = model.mesh.shape.per_stage

    def remove(self) -> None:
        self._hook.remove()
        self._absent.is_destroyed = True
        self.model.world.link.ranks_per_stage = None
        del self.model

    def _check_call(self, *_: Any) -> None:
        if not self._pass:
            refuse_outside_batch("A call of the model")

    def call_model(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._pass:
            refuse_outside_batch("engine(...)")
        return self._pass.call_model(self.model.table.module, args, kwargs)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Around a batch's passes, in which each stage goes its own way."""
        model, mesh = self.model, self.model.mesh
        with ExitStack() as exits:
            exits.enter_context(
                model.world.sequencer.in_stage(range(*map(mesh.first_of, (mesh.stage, mesh.stage + 1))))
            )
            for other in Registry.of(model.world).models.values():
                needs_ranks = other.updater or other.triggers or other.mesh.shape.batches < model.world.size
                if other is not model and (needs_ranks or other.mesh.shape.expert > 1):
                    exits.enter_context(
                        other.table.module.register_forward_pre_hook(_refuse_other_engine, prepend=True)
                    )
            # Only for now, so that they lie outside whatever else wraps a block.
            for number, block in enumerate(self.around.plan.blocks):
                stand_in = functools.partial(functools.partial, self._call_block, number)
                exits.callback(WrappedMethod(block, "forward", stand_in).remove)
            yield

    @torch.compiler.disable
    def _call_block(self, number: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._pass and not torch_internals.inside_autograd():
            return self._pass.call_block(number, forward, args, kwargs)
        if self.around.plan.stage_of(number) != self.model.mesh.stage:
            raise ZerofitError(
                f"{self.around.plan.names[number]} is recomputed together with blocks across a cut of the pipeline. "
                "Put a checkpoint around each block alone, or use activation_checkpointing in the config."
            )
        return forward(*args, **kwargs)

    @contextmanager
    def running(self, stage_pass: StagePass, virtual_stage: int) -> Iterator[None]:
        triggers, plan = self.model.triggers, self.around.plan
        if triggers:
            triggers.passed_over = set(plan.blocks[: plan.starts[virtual_stage]])
        self._pass, self._absent.is_in_pass = stage_pass, True
        try:
            with self.model.running():
                yield
        finally:
            self._pass, self._absent.is_in_pass = None, False
            if triggers:
                triggers.passed_over = ()
