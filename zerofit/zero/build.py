"""Shards a model by a plan: makes its units, and the parts that drive them."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from zerofit.comm.mesh import Mesh
from zerofit.comm.ordering.control import Control
from zerofit.comm.transports.base import Transport
from zerofit.comm.transports.shared import SharedTransport
from zerofit.comm.world import World
from zerofit.config.mesh import EXPERT_AXES, SHARD_AXES
from zerofit.device import dense, release_free_heap
from zerofit.low_precision.wrappers import is_wrapper
from zerofit.ops.kernels import Kernels
from zerofit.optim.kinds import Reaches
from zerofit.optim.step_hooks import StepHooks
from zerofit.zero.debug_log import DebugLog
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.guard import Guard, ShardedByEngine
from zerofit.zero.init.initial_values import InitialValues
from zerofit.zero.init.replicated import replicate
from zerofit.zero.model import ShardedModel
from zerofit.zero.params.early_views import EarlyViews
from zerofit.zero.params.new_weights import NewWeights
from zerofit.zero.params.read_ahead import ReadAhead
from zerofit.zero.params.sync import WeightSync
from zerofit.zero.params.triggers import Triggers
from zerofit.zero.params.unsharder import Unsharder
from zerofit.zero.plan.flats import FlatPlan, UnitPlan
from zerofit.zero.plan.memory_plan import Plan
from zerofit.zero.registry import Registry
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.step.optimizer_state import OptimizerState
from zerofit.zero.step.updater import Updater
from zerofit.zero.storage.absent import AbsentAccumulator, AbsentFlat
from zerofit.zero.storage.accumulator import (
    Accumulator,
    AllReducingAccumulator,
    FullAccumulator,
    Reductions,
    ShardedAccumulator,
)
from zerofit.zero.storage.flat import Flat, MappedFlat, Values
from zerofit.zero.storage.fp8 import Fp8Gathers
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.quantised import Int8Gathers, open_reductions
from zerofit.zero.storage.stores import Tiers
from zerofit.zero.table import ParameterTable
from zerofit.zero.unit import GatherHook, Unit
from zerofit.zero.user_hooks import UserHooks


class Optimization(NamedTuple):
    optimizer: Optimizer
    reaches: Reaches
    kernels: Kernels | None


class ModelBuilder:
    """Call it on every rank: each of its steps is a collective, or depends on the ranks' doing the same."""

    def __init__(self, plan: Plan, world: World, mesh: Mesh, number: int, tiers: Tiers) -> None:
        self._world, self._mesh, self._number, self._tiers = world, mesh, number, tiers
        self._registry = Registry.of(world)
        self._shared = SharedTransport.open(world, *plan.shared_bytes()) if plan.policy.shared_memory else None
        self._policy = replace(plan.policy, shared_memory=self._shared is not None)
        self._plan = replace(plan, policy=self._policy)
        self._transport = self._shared or mesh.group(SHARD_AXES)
        self._int8_gathers = Int8Gathers(world.device) if self._policy.quantises_weights else None
        self._fp8_gathers = Fp8Gathers()
        self._int8_reductions = None
        if self._policy.quantises_gradients:
            self._int8_reductions = open_reductions(world, mesh.shape, self._transport, plan.adding_up_first)
        self._guard, self._log = Guard(ShardedByEngine), DebugLog(world.rank, number)

    def build(
        self, values: InitialValues, optimization: Optimization | None, loss_scale: Callable[[], float]
    ) -> ShardedModel:
        plan, world = self._plan, self._world
        with world.refusing_on_all_ranks():
            early_views = EarlyViews(plan, world.device)
        values.leave_the_meta_device()
        with self._transport.writing_weights():
            flats_by_unit = [self._shard_weights(unit, values) for unit in plan.units]
        own_flats = [flat for flats in flats_by_unit for flat in flats if not flat.is_absent]
        self._fp8_gathers.open(flat for flat in own_flats if plan.gathers_in_fp8(flat.plan))
        # Only now, so that the unsharded model and these buffers are never in memory together.
        pools = Pools(plan, self._transport, world.device)
        table = ParameterTable([self._unit(index, flats, pools) for index, flats in enumerate(flats_by_unit)])
        with world.refusing_on_all_ranks():
            values.fill_the_rest(table.unmanaged, makes_them=world.rank == 0)
        replicate(table.module, table.unmanaged, table.packed, world.transport, world.device)

        model = self._assemble(table, pools, optimization, loss_scale)
        self._registry.models[self._number] = model
        early_views.follow()
        if self._policy.maps_weights:
            self._log.write("all units", "their weights lie in shared memory, so none is gathered or resharded")
        return model

    def _assemble(
        self, table: ParameterTable, pools: Pools, optimization: Optimization | None, loss_scale: Callable[[], float]
    ) -> ShardedModel:
        """Makes the parts that drive the units. A failure closes those made so far, so no hook stays on the model."""
        policy, mesh, tiers, sequencer = self._policy, self._mesh, self._tiers, self._world.sequencer
        control = Control(sequencer, self._number)
        triggers, updater = None, None
        with ExitStack() as parts:
            parts.callback(pools.close)
            for unit in table.units:
                parts.callback(unit.close)
            reducer = Reducer(table, mesh, sequencer, control, loss_scale, policy)
            parts.callback(reducer.close)
            if policy.reshards_weights:
                triggers = self._triggers(table, reducer)
                parts.callback(triggers.close)
            new_weights = NewWeights(self._world.link, self._world.device)
            weight_sync = WeightSync(table, triggers, control, mesh, self._transport, new_weights, self._fp8_gathers)
            parts.callback(weight_sync.close)
            if optimization:
                updater = self._updater(table, reducer, optimization)
                parts.callback(updater.close)
            optimizer_state = updater.state if updater else None
            state = ShardedState(
                table, optimizer_state, mesh, control, tiers, policy, weight_sync, reducer, self._plan.stage_of_buffer
            )
            parts.callback(state.close)
            return ShardedModel(
                number=self._number,
                plan=self._plan,
                world=self._world,
                mesh=mesh,
                control=control,
                table=table,
                tiers=tiers,
                pools=pools,
                triggers=triggers,
                weight_sync=weight_sync,
                reducer=reducer,
                updater=updater,
                user_hooks=UserHooks(state, reducer, StepHooks(optimization.optimizer)) if optimization else None,
                state=state,
                _all_models=self._registry.models,
                _parts=parts.pop_all(),
            )

    def _shard_weights(self, unit: UnitPlan, values: InitialValues) -> list[Flat]:
        """One unit at a time, so that a model which starts without values is never in memory in full."""
        mesh, init_shards = self._mesh, self._registry.init_shards
        stage_of = {parameter: flat.stages[0] for flat in unit.flats for parameter in flat.parameters.values()}
        splits = {parameter: split for flat in unit.flats for parameter, split in flat.splits.items()}
        init_shards.hand_over([*(stage_of if self._policy.is_pipelined else splits), *filter(is_wrapper, unit.packed)])
        in_shards = init_shards.hand_over_later(stage_of)
        with self._world.refusing_on_all_ranks() if values.has_work else nullcontext():
            own_splits = {parameter: split for parameter, split in splits.items() if stage_of[parameter] == mesh.stage}
            parts = values.parts_for(own_splits, reads_them=mesh.is_original(EXPERT_AXES))
            rest = [parameter for parameter in stage_of if parameter not in parts]
            others = values.values_for(rest, makes=lambda parameter: mesh.rank == mesh.first_of(stage_of[parameter]))
        others |= self._from_rank_0({parameter: stage_of[parameter] for parameter in rest if parameter not in others})
        made: Values = {**in_shards, **parts, **others}
        flats = [self._flat(flat, made) for flat in unit.flats]
        release_free_heap()  # or the model would be in memory twice
        return flats

    def _from_rank_0(self, stage_of: dict[Tensor, int]) -> dict[Tensor, Tensor]:
        """Its values of these parameters, for the first rank of the pipeline stage of each."""
        mesh, received, activity = self._mesh, {}, "receiving the first weights from rank 0"
        for parameter, stage in stage_of.items():
            if stage and mesh.rank == 0:
                mesh.pipeline.send(dense(parameter.detach().to(self._world.device)), stage, activity)()
            elif stage and mesh.rank == mesh.first_of(stage):
                received[parameter] = torch.empty(parameter.shape, dtype=parameter.dtype, device=self._world.device)
                mesh.pipeline.receive(received[parameter], 0, activity)()
        return received

    def _flat(self, plan: FlatPlan, values: Values) -> Flat:
        kind = AbsentFlat if not self._plan.holds(plan) else MappedFlat if self._policy.maps_weights else Flat
        return kind(plan, self._policy, self._mesh, self._transport_of(plan), self._tiers, values)

    def _transport_of(self, flat: FlatPlan) -> Transport:
        return self._shared or self._mesh.group(flat.shard_axes)

    def _unit(self, index: int, flats: list[Flat], pools: Pools) -> Unit:
        accumulators = {flat: self._accumulator(flat, pools) for flat in flats if flat.plan.trainable}
        hooks = {flat: hook for flat in flats if (hook := self.gather_hook_for(flat.plan))}
        unit_plan = self._plan.units[index]
        return Unit(index, unit_plan, flats, accumulators, hooks, self._policy, pools, self._guard, self._log)

    def gather_hook_for(self, flat: FlatPlan) -> GatherHook | None:
        """A new form goes here. Count its buffers in `Plan._packing_bytes`, and its bytes in plan/traffic.py."""
        if self._plan.gathers_in_fp8(flat):
            return self._fp8_gathers
        return self._int8_gathers if self._plan.quantises(flat, "weights") else None

    def _accumulator(self, flat: Flat, pools: Pools) -> Accumulator:
        reductions: Reductions = flat.transport
        if self._int8_reductions and self._plan.quantises(flat.plan, "gradients"):
            reductions = self._int8_reductions
        if flat.is_absent:
            return AbsentAccumulator(flat, self._policy, pools, self._tiers, reductions)
        if self._plan.all_reduces(flat.plan):
            return AllReducingAccumulator(flat, self._policy, pools, self._tiers, reductions)
        kind = ShardedAccumulator if self._policy.shard_gradients else FullAccumulator
        return kind(flat, self._policy, pools, self._tiers, reductions)

    def _triggers(self, table: ParameterTable, reducer: Reducer) -> Triggers:
        sequencer = self._world.sequencer
        staying = {unit for unit in table.units if self._plan.stays_unsharded(unit.index)}
        ring = self._tiers.rings.get("read ahead")
        unsharder = Unsharder(table.units, sequencer, self._policy.prefetch, staying, ReadAhead(ring) if ring else None)
        return Triggers(f"engine {self._number}", table, unsharder, self._guard, sequencer, reducer.backward_reached)

    def _updater(self, table: ParameterTable, reducer: Reducer, optimization: Optimization) -> Updater:
        optimizer, reaches, kernels = optimization
        state = OptimizerState(optimizer, reaches, table, self._plan, self._tiers)
        is_first = self._mesh.index(SHARD_AXES) == 0
        return Updater(state, reducer.accumulators, self._plan, self._tiers, kernels, is_first_in_group=is_first)
