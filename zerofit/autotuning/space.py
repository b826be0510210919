"""The candidates of a search. They can be too many to list, so they are held as groups of products."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from zerofit.autotuning.candidates import Candidate, MeshSizes, Sharding
from zerofit.autotuning.choices import Choices, Fixes
from zerofit.autotuning.findings import Findings, Footprint, Survey
from zerofit.autotuning.trial import Trial
from zerofit.config import Config
from zerofit.config.activations import count_recomputed
from zerofit.config.loading import validate
from zerofit.config.tuning import RECOMPUTES, AutotuningConfig, Tiling
from zerofit.errors import ConfigError

_RECOMPUTATION_STEPS = 8


def base_of(survey: Survey) -> Config:
    return validate(survey.settings, survey.source)


def batch_splits(section: AutotuningConfig, survey: Survey, mesh: MeshSizes) -> list[tuple[int | None, int]]:
    """Each micro-batch size with its accumulation. A range of global batches is covered by doubling and halving."""
    base, ranks = survey.candidate, survey.batches(mesh)
    if not base.micro_batch:
        return [(None, base.accumulation)] * (ranks == survey.ranks)
    total = base.samples * survey.ranks
    least = section.min_train_batch_size or min(total, section.max_train_batch_size or total)
    most = section.max_train_batch_size or max(total, least)
    totals = {least, most, *(total * 2.0**power for power in range(-20, 21))}
    shares = sorted(int(each) // ranks for each in totals if least <= each <= most and not each % ranks)
    smallest, largest = section.min_train_micro_batch_size_per_gpu, section.max_train_micro_batch_size_per_gpu
    return [
        (micro, share // micro)
        for share in shares
        for micro in range(smallest, min(share // mesh.pipeline_stages, largest or share) + 1)
        if not share % micro
    ]


def fractions_of(survey: Survey, section: AutotuningConfig, choices: Choices) -> list[float]:
    """One for each number of recomputed blocks. A script's own switch is for all of them."""
    steps = min(survey.blocks, _RECOMPUTATION_STEPS)
    fractions = choices.of("recomputation", (step / (steps or 1) for step in range(steps + 1)))
    if survey.script_recomputes:
        can_stop = RECOMPUTES in (section.arg_mappings or {})
        fractions = [each for each in fractions if each == 1 or (can_stop and not each)]
    if not fractions:
        raise ConfigError(
            "The script switches gradient checkpointing on itself, for all blocks. Leave `recomputation` to the "
            "tuner, or turn the script's off."
        )
    return sorted({count_recomputed(fraction, survey.blocks): fraction for fraction in fractions}.values())


def what_the_script_lacks(survey: Survey, findings: Sequence[Findings], axis: str) -> str | None:
    """For another size of this axis of the mesh."""
    if any(each.has_other_engines for each in findings):
        return "it makes several engines"
    if axis != "expert_size" and base_of(survey).gradient_allreduce_op == "sum":
        return "its gradient is a sum over the data-parallel ranks"
    if axis != "expert_size" and not any(each.uses_loader for each in findings):
        return "it does not take its batches from engine.dataloader()"
    if axis == "pipeline_stages" and not any(each.uses_train_batch for each in findings):
        return "it does not train with engine.train_batch() or fit()"
    return None


class Group(NamedTuple):
    """Of one mesh, shard size and micro-batch size. Each of `passes` goes with each sharding."""

    shardings: list[Sharding]
    passes: list[Candidate]

    def at(self, sharding: int, way: int) -> Candidate:
        return replace(self.passes[way], sharding=self.shardings[sharding])


class Space:
    """Of candidates that come to the same thing, it has only the one that is nearest to the base."""

    def __init__(self, survey: Survey, fixes: Fixes, trials: Sequence[Trial] = ()) -> None:
        """The trials so far show what the script and the model allow."""
        findings = [trial.findings for trial in trials]
        self._meshes_that_ran = {each.candidate.mesh for each in trials if each.candidate and each.findings.timing}
        self._survey, self._findings, self._base = survey, findings, base_of(survey)
        self._section = self._base.autotuning
        self.choices = Choices(survey.candidate, self._section, fixes)
        self._profile = next((each for each in findings if each.calibration), None)
        self._fractions = fractions_of(survey, self._section, self.choices)
        by_mesh = self._shardings()
        self.groups = [
            Group(shardings, passes)
            for (mesh, _), shardings in by_mesh.items()
            for split in batch_splits(self._section, survey, mesh)
            if self.choices.allows("micro_batch", split[0])
            if (passes := list(self._passes(Candidate(shardings[0], *split, 0))))
        ]
        if not self.groups:
            raise ConfigError(self._why_empty(has_shardings=bool(by_mesh)))

    def __len__(self) -> int:
        return sum(len(group.shardings) * len(group.passes) for group in self.groups)

    def __iter__(self) -> Iterator[Candidate]:
        for shardings, passes in self.groups:
            yield from (replace(each, sharding=sharding) for sharding in shardings for each in passes)

    def __contains__(self, candidate: Candidate) -> bool:
        groups = (group for group in self.groups if candidate.sharding in group.shardings)
        return any(replace(candidate, sharding=shardings[0]) in passes for shardings, passes in groups)

    def _allows_mesh(self, mesh: MeshSizes) -> bool:
        new = self.choices.new_axes(mesh)
        traced = {each.mesh for each in self._profile.variants} if self._profile else {mesh}
        can_run = not any(what_the_script_lacks(self._survey, self._findings, axis) for axis in new)
        return not new or (can_run and mesh in traced | self._meshes_that_ran)

    def _shardings(self) -> dict[tuple[MeshSizes, int | None], list[Sharding]]:
        survey, found = self._survey, dict[tuple[MeshSizes, int | None], list[tuple[Sharding, Footprint]]]()
        for sharding, footprint in sorted(survey.footprints, key=lambda entry: entry[0] != survey.candidate.sharding):
            values, everyone = sharding.values, survey.batches(sharding.mesh) * sharding.mesh.sequence_size
            sizes = {values.pop("shard_size"), sharding.shard_size or everyone}  # all ranks have two spellings
            is_allowed = all(itertools.starmap(self.choices.allows, values.items()))
            if is_allowed and any(self.choices.allows("shard_size", size) for size in sizes):
                alike = found.setdefault((sharding.mesh, sharding.shard_size), [])
                alike += [(sharding, footprint)] * all(footprint != other for _, other in alike)
        return {
            key: [sharding for sharding, _ in entries] for key, entries in found.items() if self._allows_mesh(key[0])
        }

    def _has_any(self, field: str) -> bool:
        """Whether the blocks have such activations. Before a profile, only offload is of use."""
        calibration = self._profile and self._profile.calibration
        return bool(calibration.activations.most(field)) if calibration else field == "offloaded"

    def _ways_to_recompute(self, mesh: MeshSizes) -> Iterator[dict[str, object]]:
        """Keeping products and offloading inputs are of use only once all blocks are recomputed."""
        base, choices = self._survey.candidate, self.choices
        keeps = choices.of("keep", ["none", *filter(self._has_any, ("attention", "matmuls"))])
        devices = ["cpu"] * self._survey.has_host_tier + ["nvme"] if self._has_any("offloaded") else []
        offloads = choices.of("offload_activations", ["none", *devices])
        if not self._fractions[0]:  # the base's may be for what the script recomputes in its own way
            yield {} if base.recomputation else {"keep": base.keep, "offload_activations": base.offload_activations}
        # A pipeline recomputes a share of each stage, and the models know only of the first blocks of all.
        in_part = [
            each for each in self._fractions if 0 < each < 1 and choices.is_the_tuners_idea("recomputation", each)
        ]
        fractions = [each for each in self._fractions if mesh.pipeline_stages == 1 or each not in in_part]
        for fraction, keep, offload in itertools.product(fractions, keeps, offloads):
            adds_matmuls = keep == "matmuls" and choices.is_the_tuners_idea("keep", keep)
            adds_offload = offload != "none" and choices.is_the_tuners_idea("offload_activations", offload)
            is_of_use = fraction == self._fractions[-1] and not (adds_matmuls and offload != "none")
            if fraction and (is_of_use or not (adds_matmuls or adds_offload)):
                yield {"recomputation": fraction, "keep": keep, "offload_activations": offload}

    def _tilings(self, mesh: MeshSizes) -> list[Tiling]:
        """Where the model runs on fake tensors, a tiling that failed there or saved nothing is left out."""
        possible, profile = self._survey.tilings, self._profile or Findings()
        traced = [each.tiling for each in profile.variants if each.mesh == mesh]
        usual = (each for each in traced or possible if each not in profile.idle_tilings)
        return [each for each in self.choices.of("tiling", usual) if each in (*possible, self._survey.candidate.tiling)]

    def _passes(self, plain: Candidate) -> Iterator[Candidate]:
        cannot_compile = plain.mesh.pipeline_stages > 1 and self._base.pipeline.schedule == "zero_bubble"
        compiles = [each for each in self.choices.of("compile", (False, True)) if not (each and cannot_compile)]
        ways = list(self._ways_to_recompute(plain.mesh))
        for compile, tiling, way in itertools.product(compiles, self._tilings(plain.mesh), ways):
            yield replace(plain, compile=compile, tiling=tiling, **way)

    def _why_empty(self, *, has_shardings: bool) -> str:
        survey = self._survey
        if survey.refusals:
            return f"Nothing is left to search. {survey.refusals[0]}"
        if has_shardings:
            return (
                f"No micro-batch size that is allowed divides a rank's {survey.candidate.samples} samples, and leaves "
                "one for each pipeline stage. Allow one that does, with --fix or in the autotuning section."
            )
        return (
            "No stage goes with the offload that is allowed: offload_optimizer needs stage 1 or higher, and "
            f"offload_param stage 3; and a shard_size must divide {survey.ranks}. "
            "Allow more with --fix or autotuning.candidates."
        )
