"""What one pass takes under a config, without recomputation and with it."""

from contextlib import closing, nullcontext
from dataclasses import dataclass

import torch

from zerofit.autotuning.findings import Activations
from zerofit.config import Config
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.recomputation import RecomputationOptions
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.parallel.layers import SplitLayers
from zerofit.parallel.plan import TensorPlan
from zerofit.phases import Phases
from zerofit.planner.fake_group import PlannedGroup, PlannedPages, PlannedSequenceGroup
from zerofit.planner.fake_model import trace_activations
from zerofit.tiling.tiles import only_two_tiles
from zerofit.zero.plan.memory_plan import Plan


@dataclass(frozen=True)
class TracedPass:
    """Bytes for one sample."""

    activations: Activations | None = None
    sent: float = 0
    """Inside its tensor-parallel and sequence-parallel groups."""
    offloaded: int = 0
    moved: int = 0
    """To where they are offloaded, and back."""


def trace_passes(
    plan: Plan, tensor_plan: TensorPlan, long: LongSequences, shape: tuple[int, ...], *, tokens: bool
) -> tuple[TracedPass, TracedPass]:
    config, blocks = long.config, [unit.module for unit in plan.units[1:]]

    def trace(*, recomputes: bool) -> TracedPass:
        tensor, pages = PlannedGroup(config.tensor_parallel.size), PlannedPages()
        sequence, section = PlannedSequenceGroup(config.sequence_parallel_size), config.activation_checkpointing
        offload = None if section.offload.device == "none" else InputOffload(pages, Phases())
        tiles = only_two_tiles() if tensor.size == 1 else nullcontext()  # with a group, each tile sends
        with closing(ModuleChanges(long.model, blocks, RecomputationOptions.of(config, offload))) as changes, tiles:
            changes.add_split_layers(SplitLayers(long.model, tensor_plan, tensor))
            long.apply(changes, sequence, torch.device("cpu"))
            recomputed = changes.recompute(float(recomputes))
            activations = trace_activations(plan, config, shape, tokens=tokens, recomputed=recomputed)
        return TracedPass(activations, tensor.sent + sequence.sent, pages.nbytes, pages.moved)

    plain = trace(recomputes=False)
    if _changes_recomputation(config):
        return plain, trace(recomputes=True)
    return plain, TracedPass(plain.activations, plain.sent * 1.5)  # it repeats forward's half


def _changes_recomputation(config: Config) -> bool:
    """Otherwise one trace shows both."""
    section = config.activation_checkpointing
    return section.keep != "none" or section.offload.device != "none" or config.tiling.mlp
