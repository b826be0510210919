"""A sharded model's forward pass, backward pass and step."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering import signals
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import CallKey
from zerofit.comm.world import World
from zerofit.errors import ZerofitError
from zerofit.optim.kinds import Reach
from zerofit.optim.methods import Methods
from zerofit.optim.stepper import Stepper
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.hooks import ModuleHook, takes_hooks
from zerofit.zero.params.sync import WeightSync
from zerofit.zero.params.triggers import Triggers
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.state.grad_attribute import GradAttribute
from zerofit.zero.state.offloader import Offloader
from zerofit.zero.state.optimizer_dicts import OptimizerDicts
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.step.updater import Updater
from zerofit.zero.step_checks import StepChecks
from zerofit.zero.step_report import OnAnyRank, StepReport
from zerofit.zero.storage.flat import Selection
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.table import ParameterTable
from zerofit.zero.unit import Unit
from zerofit.zero.user_hooks import Present, UserHooks

_STEP = "engine.step()"


class Weighting(NamedTuple):
    """This rank's sum of its micro-batches' weights, and of their weighted losses."""

    weight: Tensor
    loss: Tensor


class StepResult(NamedTuple):
    norm: float
    """Of the mean gradient, before clipping. The step was skipped if it is not finite."""
    mean_loss: float
    non_finite: str | None = None
    """Whose gradient was to blame, if that was asked for."""
    hook_error: Exception | None = None
    """From a hook after the update. The step has been made, so it is raised once the step is counted."""

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.norm)


@dataclass(eq=False)
class ShardedModel:
    """One engine's sharded model. It owns the parts that build.py has made, and closes them. Only the engine calls it;
    checkpoints and methods get `state`.

    In a step:

    1. The user's model runs. At stage 3 `triggers` has each unit unsharded for its turn, and resharded after it.
    2. Inside `backward`, the same happens in reverse, and `reducer` has each unit's gradient reduced.
    3. `step` has `updater` update this rank's shards, with the `user_hooks` around that.
    """

    number: int
    """Which of the process's engines it is, alike on all ranks."""
    plan: Plan
    world: World
    mesh: Mesh
    control: Control
    table: ParameterTable
    tiers: Tiers
    pools: Pools
    triggers: Triggers | None
    """None where weights are never resharded."""
    weight_sync: WeightSync
    reducer: Reducer
    updater: Updater | None
    """None without an optimizer."""
    user_hooks: UserHooks | None
    state: ShardedState
    _all_models: Mapping[int, "ShardedModel"]
    """Those of this process, this one included. A loss may flow through any of them."""
    _parts: ExitStack
    """Closes them, the last made first."""

    def __post_init__(self) -> None:
        self._checks = StepChecks(self.table)
        self._grad_attribute = GradAttribute(self.state, self.reducer, _STEP)
        self.offloader = Offloader(self.state, self.plan.policy, self.weight_sync, self.updater, self.pools)
        self._parts.callback(self.offloader.close)
        self.optimizer_dicts = OptimizerDicts(self.state, self._for_optimizer)
        self._parts.callback(self.optimizer_dicts.close)
        for stepper, reach in self.updater.steppers.items() if self.updater else ():
            if reach is not Reach.ELEMENT:
                methods = Methods(stepper, functools.partial(self._lend_to_optimizer, stepper))
                self._parts.callback(methods.close)
        for unit in self.table.units:
            if self.world.size > 1 and takes_hooks(unit.module):
                hook = ModuleHook(functools.partial(self._before_forward, unit), boundary=False)
                self._parts.enter_context(unit.module.register_forward_pre_hook(hook))

    def _before_forward(self, unit: Unit, module: nn.Module, _args: Any) -> None:
        self.weight_sync.new_weights.before_forward(unit)
        if module.training or torch.is_grad_enabled():
            # Which blocks ran, and in which order, foretells the order of the backward pass.
            self.world.sequencer.note_path(f"{self.number} {unit.index}")
            self.reducer.averager.note_forward(unit)

    @contextmanager
    def alone(self, call: str) -> Iterator[None]:
        """Around a call that all ranks make together. Neither another thread nor a signal's handler gets in between."""
        self.world.sequencer.autograd_pass.end_if_failed()
        if self.world.sequencer.stage:
            raise ZerofitError(
                f"{call} needs all ranks at once, and was called in the loss_fn of a pipeline, whose stages run it at "
                "different times. Call it before or after engine.train_batch()."
            )
        with signals.deferred(), self.world.sequencer.threads.alone(call):
            yield

    @contextmanager
    def running(self) -> Iterator[None]:
        """Around the user's code, such as a forward pass. If it raises and this rank exits, the others can say why."""
        try:
            with self.triggers.unwinding() if self.triggers else nullcontext():
                yield
        except Exception as error:
            if not self.world.sequencer.in_call:  # a call reports its own
                self.world.link.record_error(error)
            raise

    @contextmanager
    def backward(self, *, before_step: bool, weight: float | None = None) -> Iterator[None]:
        """Around a backward pass. When it ends, no gather or reduction is under way.

        The loss has this model's scale. Or it has none, and this model alone takes the gradient, times `weight`.
        """
        sequencer = self.world.sequencer
        sequencer.autograd_pass.end_if_failed()
        self.weight_sync.refuse_if_offloaded("A backward pass")
        models = [model for _, model in sorted(self._all_models.items())] if weight is None else [self]
        scale = self.reducer.loss_scale() if weight is None else 1 / weight
        # Stages 0 and 1 reduce once in a step. In its last backward pass, that overlaps with the computing.
        reduces = before_step and self.world.size > 1
        with ExitStack() as exits:
            exits.enter_context(self.running())
            exits.callback(sequencer.forget_path)
            exits.callback(self.reducer.averager.forget_forwards)
            # Not for a plain loss.backward(): after an error, its ranks would not leave the pass together.
            if reduces and self.reducer.averager.overlaps and not torch_internals.inside_autograd():
                exits.enter_context(self.reducer.averaging())
            if reduces or any(model.plan.policy.shard_gradients or model.mesh.shape.expert > 1 for model in models):
                # The key has all that decides the order of this pass's collectives, so equal keys share a schedule.
                unsharded = [model.triggers.unsharder.unsharded() for model in models if model.triggers]
                key = CallKey(f"engine {self.number} backward", f"{sequencer.path} {unsharded} {reduces}")
                exits.enter_context(sequencer.call(key))
            for model in models:  # the loss may also flow through other engines, whose steps may come later
                if not (model.reducer.is_receiving or model.weight_sync.are_offloaded):
                    exits.enter_context(model.reducer.receiving(scale, before_step=reduces and model is self))
            yield

    def weighted(self, weighting: Weighting, *, is_observed: bool) -> AbstractContextManager[None]:
        """Around the step of a `train_batch`, and the observers before it, to whom `.grad` must be the mean."""
        return self._grad_attribute.weighted(weighting.weight, is_used=is_observed)

    def step(self, weighting: Weighting, clip: float, *, finds_non_finite: bool) -> StepResult:
        """Call it on every rank. It updates the weights, unless the gradient is not finite, and drops the gradient."""
        updater, user_hooks = self.updater, self.user_hooks
        assert updater and user_hooks
        optimized = set(updater.state.parameters())
        with_gradient, hooks, backwards = self._finish_gradients(updater, optimized, user_hooks.present())
        frees_gradients = self.plan.policy.frees_gradients and self.reducer.history.backwards <= 1
        try:
            if hooks.after_accumulation:
                weight, *_ = self.world.add_up(torch.stack(weighting), "adding up the micro-batches' weights")
                self.reducer.rescale(self._unscale(weight))
                user_hooks.after_accumulation(with_gradient, backwards)
            selection = self._select(with_gradient & optimized)
            sums = torch.stack([updater.local_sum_squares(selection), *weighting])
            updater.slice_ahead(selection)
            # Without offload or hooks, the only time in a step that the host waits for the device.
            squares, weight, loss = self.world.add_up(sums, "adding up the gradient norm")
            unscale = 1.0 if hooks.after_accumulation else self._unscale(weight)
            result = StepResult(math.sqrt(squares) * unscale, loss / (weight or 1))
            if result.skipped:
                return self._name_non_finite(result, updater, selection) if finds_non_finite else result

            scale = unscale * (min(1.0, clip / (result.norm + 1e-6)) if clip else 1.0)
            if hooks.before_update or hooks.after_update:
                self.reducer.rescale(scale)
                scale = 1.0
            if hooks.before_update:
                user_hooks.before_update(with_gradient)
                selection = self._select(with_gradient & optimized)
            self.state.is_half_updated = True
            self._update(updater, selection, scale)
            self.state.is_half_updated = False
            try:
                if hooks.after_update:
                    user_hooks.after_update(with_gradient)
            except Exception as error:
                return result._replace(hook_error=error)
            return result
        finally:
            self.reducer.clear(optimized)
            if frees_gradients:
                updater.free_idle_gradients()

    def _finish_gradients(self, updater: Updater, optimized: set[Tensor], hooks: Present) -> OnAnyRank:
        """Reduce what is left, and reshard all that is not retained."""
        try:
            self.world.sequencer.autograd_pass.end_if_failed()
            self.offloader.refuse(_STEP)
            self._checks.run(updater)
            self.reducer.send_remaining()
        except Exception as error:
            self.control.report_failure(error)
            raise
        try:
            # This is the step's rendezvous. Before it, the root unit and the first block are resharded.
            with self.control.hosting(self._grad_attribute.host):
                reports = self.weight_sync.flush(_STEP, StepReport.of(self.reducer, optimized, hooks))
            self.reducer.history.check(_STEP, {rank: report.history for rank, report in reports.items()})
        except ZerofitError:
            self.reducer.show_placeholders()  # so that the model's zero_grad() is noticed
            raise
        self.reducer.averager.average_the_rest(_STEP)
        return OnAnyRank.of(reports.values(), self.reducer.accumulators)

    def _select(self, parameters: set[Tensor]) -> Selection:
        """For the update. The ranks of a tensor-parallel group get the same gradient for them."""
        selection: Selection = {}
        for flat in (flat for flat in self.reducer.accumulators if not flat.is_absent):
            if positions := [at for at, parameter in enumerate(flat.parameters) if parameter in parameters]:
                selection[flat] = positions
        self.reducer.agree_in_tensor_group(selection)
        return selection

    def _unscale(self, weight: float) -> float:
        """From a total to the mean gradient. `weight` is all ranks' together, and 0 if none had a sample."""
        groups = self.mesh.shape.per_stage // self.mesh.shape.shard  # a total is the sum over one group of ranks
        return 1 / (self.reducer.loss_scale() * ((weight or 1) / groups))

    def _name_non_finite(self, result: StepResult, updater: Updater, selection: Selection) -> StepResult:
        names = self.control.all_gather(_STEP, updater.first_non_finite(selection)).values()
        return result._replace(non_finite=next(filter(None, names), "the whole model"))

    def _update(self, updater: Updater, selection: Selection, scale: float) -> None:
        units = self.table.units
        updated = [flat.parameters[position] for flat, positions in selection.items() for position in positions]
        updated += self.table.absent  # so that an old view of one is known to be stale
        past_part_guards = torch_internals.unguarded() if self.table.has_parts else nullcontext()
        with self.weight_sync.writing(updated), self.weight_sync.guards_off(), past_part_guards:
            for wait in [wait for unit in units for wait in unit.prepare_update(selection)]:
                wait()
            updater.update(selection, scale)
        if self.plan.policy.gathers_new_weights:
            self.weight_sync.new_weights.gather(units, selection)
        self.weight_sync.refresh_retained()
        for error in [error for stepper in updater.steppers if (error := stepper.take_error())]:
            raise error

    @contextmanager
    def _for_optimizer(self, call: str) -> Iterator[None]:
        with self.alone(call), self.running():
            self.offloader.refuse(call)
            yield

    @contextmanager
    def _lend_to_optimizer(self, stepper: Stepper, call: str) -> Iterator[None]:
        assert self.updater
        with self._for_optimizer(call):
            self.state.flush_weights(call)
            with (
                self.state.writing_weights(),
                self.weight_sync.guards_off(),
                torch_internals.unguarded() if self.table.absent else nullcontext(),
                self.updater.on_owners(stepper, self.control, call),
            ):
                yield

    def close(self) -> None:
        """Each part takes its hooks off and drops its buffers, which must not wait for the garbage collector."""
        self.tiers.close()  # first, since the disk may still be using a buffer
        self._parts.close()
