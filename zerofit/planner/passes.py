"""What one pass takes under a config, without recomputation and with it."""

from dataclasses import dataclass, field

from zerofit.autotuning.activations import Activations
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.tracing.fake_pass import Inputs, trace_fake_pass
from zerofit.autotuning.tracing.stages import StageTrace
from zerofit.autotuning.tracing.work import PassWork
from zerofit.config import Config
from zerofit.config.activations import count_recomputed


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


def trace_passes(blueprint: Blueprint, sample: Inputs, fraction: float) -> tuple[TracedPass, TracedPass]:
    """The second recomputes this `fraction` of the blocks."""
    config, blocks, pipeline = blueprint.config, blueprint.blocks, blueprint.sizing.pipeline

    def trace(*, recomputes: bool) -> TracedPass:
        ran = trace_fake_pass(blueprint, sample, fraction * recomputes)
        activations = ran.timeline.summary({0, count_recomputed(fraction, len(blocks)), len(blocks)})
        stages = StageTrace(pipeline, blocks, ran.timeline, ran.products) if pipeline else None
        return TracedPass(activations, ran.sent, ran.sent_to_experts, ran.offloaded, ran.moved, stages, ran.work)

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
