"""Asks the engine's own plan what each sharding would hold and move, before anything is allocated."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, get_args

import torch
from pydantic import TypeAdapter
from pydantic_core import to_json
from torch import nn

from zerofit.autotuning.candidates import Candidate, MeshSizes, Sharding
from zerofit.autotuning.choices import Choices
from zerofit.autotuning.findings import Footprint, Survey, TrialSpec
from zerofit.autotuning.settings import candidate_in, mesh_in, set_tiling, with_mesh, with_sharding
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.worker.footprints import Parts, footprint_of
from zerofit.autotuning.worker.gauge import Gauge
from zerofit.autotuning.worker.shardings import meshes_of, shardings_of
from zerofit.comm.transports.shared_memory import map_together
from zerofit.comm.world import START_UP, World
from zerofit.config import Config
from zerofit.config.loading import settings_of, validate
from zerofit.config.tuning import Tiling
from zerofit.engine.build.capacity import Capacity, free_disk_bytes
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.errors import ConfigError
from zerofit.integrations.hugging_face.recomputation import all_switches_are_on
from zerofit.optim.blockwise import is_of_torchao
from zerofit.optim.kinds import steps_in_parts

_FOOTPRINTS = TypeAdapter(list[tuple[Sharding, Footprint]])
# Of what is free, the share that the default limit takes.
_USABLE = {"cpu": 0.9, "cuda": 0.98}


class _Share(NamedTuple):
    footprints: str
    refusals: list[str]


class _Memory(NamedTuple):
    """One rank's figures for the fields of a `Survey` with these names."""

    default_limit: int
    host_room: int
    disk_room: int
    startup_peak: int
    without_model: int


def swap_folder_for(base: Config, spec: TrialSpec) -> str:
    zero = base.zero_optimization
    sections = zero.offload_optimizer, zero.offload_param, base.activation_checkpointing.offload
    return spec.swap_folder or next((each.nvme_path for each in sections if each.nvme_path), str(Path.cwd()))


def _tilings(model: nn.Module, base: Config, choices: Choices, refusals: list[str]) -> list[Tiling]:
    """MLPs alone are tiled only where the loss cannot be, which costs less."""
    found: list[Tiling] = []
    for tiling in get_args(Tiling):
        try:
            LongSequences.of(model, validate(set_tiling(with_mesh(base, mesh_in(base)), tiling), base.source))
        except ConfigError as error:
            refusals += [str(error)] * (tiling in choices.listed.get("tiling", ()))
        else:
            found += [tiling] * (tiling != "mlp" or "loss" not in found or tiling in choices.of("tiling"))
    return found


class Surveyor:
    """Owns the blueprints of this rank's share of the meshes, which the profile later traces."""

    def __init__(self, base: Config, config: Config, spec: TrialSpec, parts: Parts, world: World) -> None:
        """Call it on every rank. `config` is what this trial runs."""
        can_share = parts[0][0].can_share and map_together(world, 1) is not None
        self._parts = [(replace(sizing, can_share=can_share), plan) for sizing, plan in parts]
        self._base, self._config, self._spec, self._world = base, config, spec, world
        self._sizing, self._plan = self._parts[0]
        self._folder = swap_folder_for(base, spec)
        self._script_recomputes = all_switches_are_on(unit.module for unit in self._plan.units[1:])
        self._candidate = spec.candidate or self._candidate_in(config)
        self.choices = Choices(self._candidate_in(base if spec.candidate else config), base.autotuning, spec.fixes)
        self.blueprints: dict[MeshSizes, Blueprint] = {}
        self._refusals: list[str] = []

    def _candidate_in(self, config: Config) -> Candidate:
        candidate = candidate_in(config, self._world.size, self._sizing.ranks_per_host)
        return replace(candidate, recomputation=1.0) if self._script_recomputes else candidate

    def _plan_meshes(self) -> None:
        """Meshes that differ only in their stages go to one rank, since one trace serves them."""
        world, base, by_stage = self._world, self._base, defaultdict(list)
        listed = meshes_of(self.choices, world.size, self._sizing.ranks_per_host)
        for mesh in dict.fromkeys([self._candidate.mesh, mesh_in(base), *listed]):
            by_stage[replace(mesh, pipeline_stages=1)].append(mesh)
        for mesh in itertools.chain(*list(by_stage.values())[world.rank :: world.size]):
            try:
                settings = with_sharding(base, Sharding(self._config.zero_optimization.stage, mesh=mesh), self._folder)
                self.blueprints[mesh] = Blueprint.of(self._sizing, validate(settings, base.source))
            except Exception as error:  # a mesh that was only the tuner's idea must not end the trial
                if not self.choices.new_axes(mesh):
                    self._refusals.append(str(error))

    def _footprints(self) -> Iterator[tuple[Sharding, Footprint]]:
        streams = all(steps_in_parts(each) and not is_of_torchao(each) for each in self._sizing.reaches)
        for mesh, blueprint in self.blueprints.items():
            parts = [(blueprint.sizing, blueprint.plan), *self._parts[1:]]
            shardings = shardings_of(self.choices, blueprint, mesh, streams=streams)
            for sharding in dict.fromkeys([*shardings, *[self._candidate.sharding] * (mesh == self._candidate.mesh)]):
                settings = with_sharding(self._base, sharding, self._folder)
                yield sharding, footprint_of(parts, validate(settings, self._base.source))

    def survey(self, capacity: Capacity, gauge: Gauge) -> Survey:
        """Call it on every rank."""
        sizing, plan, world, folder, kind = self._sizing, self._plan, self._world, self._folder, self._world.device.type
        if self._spec.profile:  # a search keeps only the base's survey, and a profile reads its own
            self._plan_meshes()
        tilings = _tilings(sizing.model, self._base, self.choices, self._refusals)
        share = _Share(to_json(list(self._footprints())).decode(), self._refusals)
        shares = world.control.all_gather(START_UP, share).values()
        own = sum(p.nbytes for p in sizing.model.parameters() if p.device.type == kind and p.layout is torch.strided)
        largest = max(
            (flat.layout.size * plan.policy.master_dtype(flat.dtype).itemsize for flat in plan.flats()), default=0
        )
        # Weights that are mapped from a file may not be resident yet.
        without_model, disk = max(gauge.used() - own, 0), free_disk_bytes(Path(folder).expanduser())
        mine = _Memory(
            default_limit=int(without_model + _USABLE[kind] * (capacity.device or capacity.host)),
            host_room=capacity.host,
            disk_room=(disk or 0) // capacity.neighbours,
            # A unit is copied, and its shard copied again, before the original goes.
            startup_peak=max(gauge.peak(), gauge.used() + largest + largest // plan.ranks),
            without_model=without_model,
        )
        ranks = world.control.all_gather(START_UP, mine).values()
        return Survey(
            settings=settings_of(self._base),
            source=self._base.source,
            candidate=self._candidate,
            device=kind,
            ranks=sizing.mesh_shape(self._config).batches,
            blocks=len(plan.units) - 1,
            swap_folder=folder,
            footprints=[entry for each in shares for entry in _FOOTPRINTS.validate_json(each.footprints)],
            tilings=tilings,
            refusals=list(dict.fromkeys(why for each in shares for why in each.refusals)),
            script_recomputes=self._script_recomputes,
            has_host_tier=sizing.has_host_tier,
            ranks_per_host=sizing.ranks_per_host,
            default_limit=min(each.default_limit for each in ranks),
            host_room=min(each.host_room for each in ranks),
            disk_room=min(each.disk_room for each in ranks),
            startup_peak=max(each.startup_peak for each in ranks),
            without_model=max(each.without_model for each in ranks),
        )
