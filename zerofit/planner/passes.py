"""What one pass takes under a config, without recomputation and with it."""

from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import torch

from zerofit.autotuning.findings import Activations
from zerofit.config import Config
from zerofit.config.activations import count_recomputed
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.recomputation import RecomputationOptions
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.parallel.expert.layers import ExpertLayers
from zerofit.parallel.expert.plan import ExpertPlan
from zerofit.parallel.layers import SplitLayers
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.parallel.plan import TensorPlan
from zerofit.phases import Phases
from zerofit.planner.fake_group import (
    PlannedExpertGroup,
    PlannedExpertWeights,
    PlannedGroup,
    PlannedPages,
    PlannedSequenceGroup,
)
from zerofit.planner.fake_model import trace_pass
from zerofit.planner.stages import StageTrace, noting_products
from zerofit.planner.work import PassWork
from zerofit.tiling.tiles import only_two_tiles
from zerofit.zero.plan.memory_plan import Plan


@dataclass(frozen=True)
class TracedPass:
    """Bytes for one sample."""

    activations: Activations | None = None
    sent: float = 0
    """Inside its tensor-parallel and sequence-parallel groups."""
    sent_to_experts: int = 0
    offloaded: int = 0
    moved: int = 0
    """To where they are offloaded, and back."""
    stages: StageTrace | None = None
    work: PassWork = field(default_factory=PassWork)


def trace_passes(
    plan: Plan,
    tensor_plan: TensorPlan,
    expert_plan: ExpertPlan,
    long: LongSequences,
    pipeline: PipelinePlan | None,
    shape: tuple[int, ...],
    fraction: float,
    *,
    tokens: bool,
) -> tuple[TracedPass, TracedPass]:
    """The second recomputes this `fraction` of the blocks."""
    config, blocks = long.config, [unit.module for unit in plan.units[1:]]

    def trace(*, recomputes: bool) -> TracedPass:
        tensor, pages = PlannedGroup(config.tensor_parallel.size), PlannedPages()
        sequence, section = PlannedSequenceGroup(config.sequence_parallel_size), config.activation_checkpointing
        offload = None if section.offload.device == "none" else InputOffload(pages, Phases())
        experts, cpu = PlannedExpertGroup(config.expert_parallel.size), torch.device("cpu")
        tiles = only_two_tiles() if tensor.size == experts.size == 1 else nullcontext()  # with a group, each tile sends
        with closing(ModuleChanges(long.model, blocks, RecomputationOptions.of(config, offload))) as changes, tiles:
            changes.add_split_layers(SplitLayers(long.model, tensor_plan, tensor))
            changes.add_experts(ExpertLayers(expert_plan, experts, experts, PlannedExpertWeights, cpu))
            long.apply(changes, sequence, cpu)
            recomputed = changes.recompute(fraction * recomputes)
            with noting_products(long.model, pipeline) as products:
                tracer, work = trace_pass(plan, config, shape, tokens=tokens)
        stages = StageTrace(pipeline, blocks, tracer.timeline(), products) if pipeline else None
        sent = tensor.sent + sequence.sent
        return TracedPass(tracer.summary(1, recomputed), sent, experts.sent, pages.nbytes, pages.moved, stages, work)

    plain = trace(recomputes=False)
    if pipeline or _changes_recomputation(config):
        return plain, trace(recomputes=True)
    share = count_recomputed(fraction, len(blocks)) / (len(blocks) or 1)
    sent = plain.sent * (1 + share / 2)  # it repeats forward's half
    return plain, TracedPass(plain.activations, sent, work=plain.work.recomputing(share))


def _changes_recomputation(config: Config) -> bool:
    """Otherwise one trace shows both."""
    section = config.activation_checkpointing
    runs_by_itself_again = config.tiling.mlp or config.expert_parallel.size > 1
    return section.keep != "none" or section.offload.device != "none" or runs_by_itself_again
