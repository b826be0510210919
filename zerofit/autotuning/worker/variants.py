"""Traces the script's batch on fake tensors, under the meshes and tilings that the profile did not run."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from zerofit import torch_internals
from zerofit.autotuning.activations import Load, Peak
from zerofit.autotuning.candidates import MeshSizes
from zerofit.autotuning.findings import Survey, Variant
from zerofit.autotuning.settings import set_tiling, with_mesh
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.tracing.fake_pass import FakePass, Inputs, compute_as_plain_layers, trace_fake_pass
from zerofit.autotuning.tracing.stages import StageTrace
from zerofit.autotuning.tracing.timeline import Timeline
from zerofit.config.loading import validate
from zerofit.config.tuning import Tiling
from zerofit.errors import summarize
from zerofit.integrations.hugging_face.planning import prepare_for_fake_tensors
from zerofit.parallel.pipeline.schedule import Schedule

# Enough for each stage to have as many in flight as it ever has.
_ROUNDS = 4


def _variant(mesh: MeshSizes, tiling: Tiling, blueprint: Blueprint, ran: FakePass, counts: Collection[int]) -> Variant:
    work, size, pipeline = ran.work, ran.timeline.micro_batch, blueprint.sizing.pipeline
    in_tiles = work.total.flops - work.model_flops  # which run again with or without recomputation
    amounts = work.total.flops, max(work.forward_of_blocks.flops - in_tiles, 0), ran.sent + ran.sent_to_experts
    flops, again, sent = (amount / size for amount in amounts)
    if not pipeline:
        return Variant(mesh, tiling, ran.timeline.summary(counts), flops, again, sent, ran.exchanges)

    def stages_of(timeline: Timeline) -> StageTrace:
        return StageTrace(pipeline, blueprint.blocks, timeline, ran.products)

    def peaks(timeline: Timeline, *, sharded: bool) -> list[Peak]:
        schedule = Schedule.of(blueprint.config.pipeline, _ROUNDS * pipeline.stages)
        return stages_of(timeline).peaks(schedule, sharded=sharded)

    stages, numbers = stages_of(ran.timeline), range(pipeline.stages)
    share = max(work.share_of_stage(stages.share_of_blocks(at), is_last=at == numbers[-1]) for at in numbers)
    between = max(stages.sent(at).total() for at in numbers) / size
    return Variant(mesh, tiling, ran.timeline.summary(counts, peaks), flops, again, sent, ran.exchanges, share, between)


class Variants:
    """For a model that its engine has left."""

    def __init__(self, survey: Survey, inputs: Inputs, size: int, counts: Collection[int]) -> None:
        """`inputs` have `size` samples, and `counts` are the numbers of recomputed blocks to predict."""
        self._survey, self._size, self._counts = survey, size, counts
        self._inputs = torch_internals.tree_map_only(Tensor, Tensor.cpu, inputs)
        self.failures: list[str] = []

    def _trace(self, blueprint: Blueprint, mesh: MeshSizes, tiling: Tiling) -> FakePass:
        settings = set_tiling(with_mesh(blueprint.config, mesh), tiling)
        settings.pop("activation_checkpointing", None)
        blueprint = replace(blueprint, config=validate(settings, blueprint.config.source))
        return trace_fake_pass(blueprint, self._inputs, size=self._size, as_on_gpus=self._survey.device == "cuda")

    def of(self, blueprints: Mapping[MeshSizes, Blueprint], tilings: Sequence[Tiling]) -> Iterator[Variant]:
        traced: dict[tuple[MeshSizes, Tiling], FakePass] = {}
        # One trace serves any number of stages, if it has noted what a pipeline needs.
        for mesh in sorted(blueprints, key=lambda mesh: -mesh.pipeline_stages):
            blueprint = blueprints[mesh]
            for change in (compute_as_plain_layers, prepare_for_fake_tensors):
                change(blueprint.sizing.model)
            for tiling in tilings:
                try:
                    if (key := (replace(mesh, pipeline_stages=1), tiling)) not in traced:
                        traced[key] = self._trace(blueprint, mesh, tiling)
                    yield _variant(mesh, tiling, blueprint, traced[key], self._counts)
                except Exception as error:
                    what = ", ".join(filter(None, [str(mesh), f"tiling {tiling}" * (tiling != "none")]))
                    self.failures.append(f"{what or 'the model'}: {summarize(error).splitlines()[0]}")


def idle_tilings(variants: Sequence[Variant], size: int) -> list[Tiling]:
    """Of one mesh, those that save nothing beyond the one before them."""
    peaks = [[each.activations.peak(Load(size), count, sharded=False) for count in (0, -1)] for each in variants]
    pairs = zip(variants[1:], peaks[1:], peaks, strict=False)
    return [each.tiling for each, own, before in pairs if all(a > 0.98 * b for a, b in zip(own, before, strict=True))]
