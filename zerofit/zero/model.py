"""A model with its state sharded by a policy. It ties the parts of this package together for the engine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.sequencer import CallKey
from zerofit.comm.transports.shared import SharedTransport
from zerofit.comm.world import World
from zerofit.device import release_free_heap
from zerofit.errors import ZerofitError
from zerofit.ops.kernels import Kernels
from zerofit.zero.grads.reducer import Gradients
from zerofit.zero.hooks import ModuleHook, takes_hooks
from zerofit.zero.init.initial_values import Construction
from zerofit.zero.init.replicated import replicate
from zerofit.zero.init.zero_init import LooseShards
from zerofit.zero.params.saved import Place
from zerofit.zero.params.triggers import ShardedWeights
from zerofit.zero.params.writes import Writes
from zerofit.zero.plan.memory_plan import Plan, UnitPlan
from zerofit.zero.plan.units import ROOT
from zerofit.zero.state.local_shards import Companion
from zerofit.zero.step.updater import Reaches, Selection, Updater
from zerofit.zero.storage.accumulator import Accumulator, ShardedAccumulator, WholeAccumulator
from zerofit.zero.storage.flat import Flat, MappedFlat, Unit
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.quantised import Quantised, open_reductions
from zerofit.zero.storage.stores import Store, Tiers


class ShardedModel:
    def __init__(
        self, plan: Plan, world: World, mesh: Mesh, number: int, tiers: Tiers, construction: Construction
    ) -> None:
        shared = SharedTransport.open(world, *plan.shared_bytes()) if plan.policy.shared_memory else None
        plan = replace(plan, policy=replace(plan.policy, shared_memory=shared is not None))
        self.plan, self.policy, self.world, self.number = plan, plan.policy, world, number
        self.mesh = mesh
        self.transport = transport = shared or mesh.shards
        """Among the ranks that share the shards."""
        self._int8_gathers = Quantised(transport, world.device) if self.policy.quantises_weights else None
        self._int8_reductions = (
            open_reductions(world, mesh.shape, plan.adding_up_first) if self.policy.quantises_gradients else None
        )
        self.module = plan.units[ROOT].module
        self.tiers = tiers
        construction.leave_the_meta_device()
        self.units = [self._build_unit(index, unit, construction) for index, unit in enumerate(plan.units)]
        self.flats = [flat for unit in self.units for flat in unit.flats]
        self.places: dict[Tensor, Place] = {
            parameter: (unit, flat, position)
            for unit in self.units
            for flat in unit.flats
            for position, parameter in enumerate(flat.parameters)
        }
        self.unmanaged: dict[Any, str] = {p: name for name, p in self.module.named_parameters() if p not in self.places}
        with world.failing_together():
            construction.fill_the_rest(self.unmanaged, makes_them=world.rank == 0)
        replicate(self.module, self.unmanaged, world.transport, world.device)

        self.pools = Pools(plan, transport, world.device)
        accumulators = {flat: self._accumulator(flat) for flat in self.flats if flat.plan.trainable}
        self.gradients = Gradients(self.units, accumulators, world.sequencer, sharded=self.policy.shard_gradients)
        self.updater: Updater | None = None
        self.companions: dict[str, Companion] = {}
        self.weights: ShardedWeights | None = None
        if self.policy.releases_weights:
            self.weights = ShardedWeights(
                f"engine {number}",
                self.units,
                self.places,
                self.pools,
                world.sequencer,
                self.policy.prefetch,
                lambda unit: self.gradients.turn_to(unit.index),
            )
        self.handles: list[Any] = [
            unit.module.register_forward_pre_hook(ModuleHook(functools.partial(self._note_path, unit), boundary=False))
            for unit in self.units
            if world.size > 1 and takes_hooks(unit.module)
        ]
        self.recomputing: list[Any] = []
        """The handles of the blocks that are recomputed."""
        self.writes = Writes(
            self.module,
            {parameter: self.name_of(parameter) for parameter in self.places},
            mesh,
            self.split_parameters(),
        )
        self.handles += self.writes.handles
        for unit in dict.fromkeys(self.places[parameter][0] for parameter in self.writes.merged):
            if self.weights:  # for good: its rows differ by rank until the step merges them
                self.weights.residency.fetch_together([unit])
                self.weights.residency.hold(unit, may_write=True)
        self._stale_units: list[Unit] = []
        self.fence()
        world.models[number] = self

    def _build_unit(self, index: int, plan: UnitPlan, construction: Construction) -> Unit:
        parameters = [parameter for flat in plan.flats for parameter in flat.parameters.values()]
        LooseShards.of(self.world).hand_over(parameters)
        with self.world.failing_together() if construction.has_work else nullcontext():
            values = construction.values_for(parameters, makes_them=self.world.rank == 0)
        kind = MappedFlat if self.policy.maps_weights else Flat
        flats = [kind(flat, self.policy, self.mesh, self.transport, self.tiers, values) for flat in plan.flats]
        for flat in flats:
            flat.quantised = self._int8_gathers if self.plan.quantises(flat.plan, "weights") else None
        release_free_heap()  # or the model would be in memory twice
        return Unit(index, plan.name, plan.module, flats)

    def _accumulator(self, flat: Flat) -> Accumulator:
        transport = (self.plan.quantises(flat.plan, "gradients") and self._int8_reductions) or self.transport
        if self.policy.shard_gradients:
            return ShardedAccumulator(flat, self.pools, transport, self.tiers, self.policy.gradient_tier)
        return WholeAccumulator(flat, self.pools, transport, self.tiers)

    def split_parameters(self) -> set[Tensor]:
        return {parameter for flat in self.flats for parameter in flat.plan.splits}

    def _note_path(self, unit: Unit, module: nn.Module, _args: Any) -> None:
        if module.training or torch.is_grad_enabled():
            self.world.sequencer.note_path(f"{self.number} {unit.index}")

    def name_of(self, parameter: Tensor) -> str:
        _, flat, position = self.places[parameter]
        return flat.names[position]

    def attach_optimizer(self, optimizer: torch.optim.Optimizer, reaches: Reaches, kernels: Kernels | None) -> None:
        self.updater = Updater(
            optimizer, reaches, self.gradients.accumulators, self.plan, self.transport, self.tiers, kernels
        )

    def _all_models(self) -> list["ShardedModel"]:
        """A loss may flow through the other engines of this process too."""
        models = [model for _, model in sorted(self.world.models.items())]
        for model in models:
            if model.weights:
                model.weights.end_stray_backward()
        return models

    def meet(self, name: str, payload: Any = None) -> dict[int, Any]:
        self._all_models()
        return self.world.sequencer.meet(name if self.number == 1 else f"{name} of engine {self.number}", payload)

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """If this rank raises and then exits, the others can say why."""
        try:
            with self.weights.unwinding() if self.weights else nullcontext():
                yield
        except Exception as error:
            if not self.world.sequencer.in_call:
                self.world.link.leave_word(error)
            raise

    @contextmanager
    def backward(self, *, before_step: bool) -> Iterator[None]:
        """Around a backward pass. Whole gradients are reduced, overlapped with it, only in the last before a step."""
        models, sequencer = self._all_models(), self.world.sequencer
        send_early = before_step and self.world.size > 1
        with ExitStack() as exits:
            exits.enter_context(self.reporting_errors())
            exits.callback(setattr, sequencer, "path", 0)
            if send_early or any(model.policy.shard_gradients for model in models):
                resident = [model.weights.residency.resident() for model in models if model.weights]
                key = CallKey(f"engine {self.number} backward", f"{sequencer.path} {resident} {send_early}")
                exits.enter_context(sequencer.call(key))
            for model in models:
                receiving = model.gradients.receiving(
                    self.gradients.loss_scale, send_early=send_early and model is self
                )
                exits.enter_context(receiving)
            yield

    def release_all(self) -> list[int]:
        """Gives the units that must stay resident, because something still looks at their weights."""
        return self.weights.residency.release_all() if self.weights else []

    def meet_and_keep_writes(
        self, name: str, payload: Any = None, suspects: Sequence[Tensor] = (), writer: int | None = None
    ) -> dict[int, Any]:
        """A meeting after which the shards hold what was written to the parameters. Follow it with a collective."""
        staying = self.release_all()
        replies = self.meet(name, [payload, self.writes.seen(), staying])
        self._stale_units = [
            self.units[index] for index in sorted({i for *_, theirs in replies.values() for i in theirs})
        ]
        if self.writes.reconcile({rank: seen for rank, (_, seen, _) in replies.items()}, suspects, writer):
            self.fence()
        for flat in () if self.weights else self.flats:
            flat.keep_writes()
        self.release_all()
        return {rank: theirs for rank, (theirs, *_) in replies.items()}

    def settle_gradients(self, name: str, describe: Callable[[], Any] = lambda: None) -> dict[int, Any]:
        """As `meet_and_keep_writes`, and afterwards the totals are the whole gradient so far. `describe` makes the
        payload, once this rank's own gradients are in."""
        self.gradients.settle_for_reading()
        replies = self.meet_and_keep_writes(name, describe())
        self._average_replicas(name)
        return replies

    def _average_replicas(self, name: str) -> None:
        if self.mesh.shape.replicate == 1:
            return
        accumulators = list(self.gradients.accumulators.values())
        mine = [at for at, each in enumerate(accumulators) if each.has_total and not each.is_averaged]
        for at in sorted({at for theirs in self.meet(name, mine).values() for at in theirs}):
            accumulators[at].average(self.mesh.replicas, self.policy.wire_dtype_for(accumulators[at].flat.plan.dtype))

    def set_weight(self, flat: Flat, position: int, values: Tensor) -> None:
        if fragment := flat.layout.fragment(position, flat.owned):
            master = flat.load_master()
            master[fragment.in_span] = values.view(-1)[fragment.in_parameter]
            flat.save_master(master)
        if flat.whole is not None and not self.policy.maps_weights:
            flat.view(flat.whole, position).copy_(values)
        with torch_internals.unguarded():
            torch.autograd.graph.increment_version(flat.parameters[position])
        self.writes.forget()
        self.fence()

    def fence(self) -> None:
        """After writing to shared weights, and before any rank reads them again."""
        if isinstance(self.transport, SharedTransport):
            self.transport.fence("publishing the weights")

    def finish_gradients(self, updater: Updater) -> Selection:
        """Complete the reduction, and agree on which parameters this step updates."""
        accumulators = self.gradients.accumulators
        try:
            self._all_models()
            optimized = self._check_optimized(updater.parameters())
            self.gradients.take_edits()
            self.gradients.flush()
        except Exception as error:
            self.world.sequencer.announce(error)
            raise
        used = [sum(1 << position for position in accumulator.used) for accumulator in accumulators.values()]
        replies = self.meet_and_keep_writes("engine.step()", [hex(mask) for mask in used]).values()
        self._average_replicas("engine.step()")
        selection: Selection = {}
        for at, flat in enumerate(accumulators):
            mask = functools.reduce(int.__or__, (int(masks[at], 16) for masks in replies))
            positions = [i for i, parameter in enumerate(flat.parameters) if mask >> i & 1 and parameter in optimized]
            if positions:
                selection[flat] = positions
                if self.mesh.shape.tensor > 1 and not flat.plan.splits:
                    accumulators[flat].agree(self.mesh.tensor)
        return selection

    def _check_optimized(self, parameters: Sequence[Tensor]) -> set[Tensor]:
        with torch_internals.unguarded():
            for flat in (flat for flat in self.flats if not flat.plan.trainable):
                for name, parameter in zip(flat.names, flat.parameters, strict=True):
                    if parameter.requires_grad:
                        raise ZerofitError(
                            f"{name} was frozen at zerofit.initialize and is trainable now. Leave it trainable for "
                            "that call and freeze it afterwards; requires_grad_() then works both ways."
                        )
        check_in_model(parameters, self.places.keys() | self.unmanaged.keys())
        return set(parameters)

    def first_non_finite(self, updater: Updater, selection: Selection) -> str:
        gradients = (entry for each in selection.items() for entry in updater.shard_gradients(*each).items())
        name = next((name for name, gradient in gradients if not gradient.isfinite().all()), None)
        return next((found for found in self.meet("engine.step()", name).values() if found), "the whole model")

    def update(self, updater: Updater, selection: Selection, scale: float) -> None:
        guards: AbstractContextManager[None] = self.weights.residency.unguarded() if self.weights else nullcontext()
        with guards:
            updater.update(selection, scale)
        self._publish_weights()

    def share_loaded(self, states: list[tuple[Flat, Store]]) -> None:
        """After each rank has written its shard of the weights, and of these stores: complete what is kept whole."""
        masters = [(flat, flat.master) for flat in self.flats if flat.has_copy]
        wholes = [(flat, store.load()) for flat, store in (*masters, *states) if flat.owned != flat.shard]
        if not (self.policy.shard_weights or self.policy.maps_weights):
            wholes += [(flat, flat.whole) for flat in self.flats if flat.whole is not None]
        for flat, whole in wholes:
            self.transport.all_gather(whole, whole[flat.shard], f"sharing what was loaded for {flat.names[0]}")()
        with torch_internals.unguarded():
            torch.autograd.graph.increment_version(list(self.places))
        self._publish_weights()

    def _publish_weights(self) -> None:
        self.writes.forget()
        self.fence()
        if self.weights and self._stale_units:  # whoever still looks at these must see the new weights
            self.weights.residency.fetch_together(self._stale_units)
            self.weights.residency.release_all()

    def close(self) -> None:
        for handle in reversed(self.handles + self.recomputing):
            handle.remove()
        self.gradients.close()
        self.companions.clear()
        if self.updater:
            self.updater.close()
        if self.weights:
            self.weights.close()
        if self.tiers.swap:
            self.tiers.swap.close()
        # These refer to each other, and their buffers must not wait for the garbage collector.
        residency = self.weights and self.weights.residency
        for part in (
            *self.flats,
            *self.gradients.accumulators.values(),
            self.updater,
            self.pools,
            self.tiers,
            residency,
        ):
            getattr(part, "__dict__", {}).clear()


def check_in_model(optimized: Sequence[Tensor], parameters: Any) -> None:
    if stranger := [tensor for tensor in optimized if tensor not in parameters]:
        raise ZerofitError(
            f"The optimizer holds a tensor of shape {tuple(stranger[0].shape)} that is not a parameter of the model. "
            "Register it in the model, and build the optimizer from the same model that zerofit.initialize gets."
        )
