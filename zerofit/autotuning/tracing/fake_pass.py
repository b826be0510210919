"""One pass of a blueprint's model on fake tensors, with doubles for the other ranks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.autotuning.tracing.blueprint import Blueprint
from zerofit.autotuning.tracing.fake_group import (
    PlannedExpertGroup,
    PlannedExpertWeights,
    PlannedGroup,
    PlannedPages,
    PlannedSequenceGroup,
)
from zerofit.autotuning.tracing.fake_modes import AttentionAsOnGpus, GroupedProducts, KnownIndices
from zerofit.autotuning.tracing.memory import MemoryTracer
from zerofit.autotuning.tracing.stages import noting_products
from zerofit.autotuning.tracing.timeline import Timeline
from zerofit.autotuning.tracing.work import PassWork, WorkCount
from zerofit.config import Config
from zerofit.device import CPU
from zerofit.engine.blocks.changes import ModuleChanges
from zerofit.engine.blocks.input_offload import InputOffload
from zerofit.engine.blocks.recomputation import RecomputationOptions
from zerofit.engine.build.long_sequences import LongSequences
from zerofit.engine.step import precision
from zerofit.low_precision import bitsandbytes
from zerofit.parallel.expert.layers import ExpertLayers
from zerofit.parallel.layers import SplitLayers
from zerofit.phases import Phases
from zerofit.tiling.tiles import only_two_tiles
from zerofit.zero.hooks import tensors_in

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


class FakePass(NamedTuple):
    timeline: Timeline
    work: PassWork
    products: Counter[int]
    """As `noting_products` gives them."""
    sent: float
    """Bytes, inside the tensor-parallel and sequence-parallel groups."""
    sent_to_experts: int
    exchanges: int
    """The collectives that send both."""
    offloaded: int
    moved: int
    """To where they are offloaded, and back."""


def compute_as_plain_layers(model: nn.Module) -> None:
    """bitsandbytes' would not take the plain stand-ins for their weights."""
    for layer in filter(bitsandbytes.is_linear, model.modules()):
        vars(layer)["forward"] = MethodType(nn.Linear.forward, layer)


def loss_in(output: Any) -> Tensor:
    """The model's own, or else something to start backward from."""
    outputs = [tensor for tensor in tensors_in(output) if tensor.requires_grad]
    return next((tensor for tensor in outputs if not tensor.dim()), outputs[0]).mean()


class _Pass(nn.Module):
    """Forward and backward as one call, since a recomputation needs the stand-ins too."""

    def __init__(self, model: nn.Module, config: Config) -> None:
        super().__init__()
        self.model, self._config = model, config

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        args, kwargs = precision.cast_inputs(self._config, (args, kwargs))
        with precision.autocast(self._config, CPU):
            loss = loss_in(self.model(*args, **kwargs))
        loss.backward()


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def _fakes_for(blueprint: Blueprint) -> tuple[dict[str, Tensor], dict[Tensor, int]]:
    """By name, and each parameter's unit."""
    fakes, unit_of = {}, {}
    for name, (shape, dtype, is_trainable, unit) in blueprint.stand_ins.items():
        fake = torch.empty(shape, dtype=dtype)
        fakes[f"model.{name}"] = fake = fake if is_trainable is None else nn.Parameter(fake, is_trainable)
        if unit is not None:
            unit_of[fake] = unit
        if is_trainable:
            fake.register_post_accumulate_grad_hook(_drop_gradient)
    return fakes, unit_of


def _fake_if_large(value: Any) -> Any:
    is_large = isinstance(value, Tensor) and value.is_floating_point() and value.dim() > 0
    return torch.empty(value.shape, dtype=value.dtype, requires_grad=value.requires_grad) if is_large else value


@contextmanager
def _tracing(tracer: MemoryTracer) -> Iterator[None]:
    tracer.begin()
    try:
        yield
    finally:
        tracer.end()


def trace_fake_pass(
    blueprint: Blueprint, inputs: Inputs, fraction: float = 0, *, size: int = 1, as_on_gpus: bool = True
) -> FakePass:
    """`inputs` have `size` samples, on the CPU or the meta device. This `fraction` of the blocks is recomputed."""
    config, model, blocks = blueprint.config, blueprint.sizing.model, blueprint.blocks
    tensor, sequence = PlannedGroup(config.tensor_parallel.size), PlannedSequenceGroup(config.sequence_parallel_size)
    experts, pages, count = PlannedExpertGroup(config.expert_parallel.size), PlannedPages(), WorkCount()
    offload = None if config.activation_checkpointing.offload.device == "none" else InputOffload(pages, Phases())
    with ExitStack() as exits:
        changes = exits.enter_context(closing(ModuleChanges(model, blocks, RecomputationOptions.of(config, offload))))
        changes.add_split_layers(SplitLayers(model, blueprint.tensor_plan, tensor))
        changes.add_experts(ExpertLayers(blueprint.expert_plan, experts, experts, PlannedExpertWeights, CPU))
        LongSequences.of(model, config).apply(changes, sequence, CPU)
        recomputed = changes.recompute(fraction)
        products = exits.enter_context(noting_products(model, blueprint.sizing.pipeline))
        if tensor.size == experts.size == 1:  # with a group, each tile sends
            exits.enter_context(only_two_tiles())
        exits.enter_context(torch_internals.fake_tensors())
        exits.enter_context(CPU)  # whatever the script's default device
        (fakes, unit_of), inputs = _fakes_for(blueprint), torch_internals.tree_map(_fake_if_large, inputs)
        tracer = MemoryTracer(blocks, unit_of, CPU)
        for context in (KnownIndices(), GroupedProducts(), _tracing(tracer), count.counting(blocks)):
            exits.enter_context(context)
        if as_on_gpus:
            exits.enter_context(AttentionAsOnGpus())
        torch.func.functional_call(_Pass(model, config), fakes, inputs)
    sent = tensor.sent + sequence.sent, experts.sent, tensor.calls + sequence.calls + experts.calls
    return FakePass(
        tracer.timeline(size, recomputed, with_heap=not as_on_gpus),
        count.work,
        products,
        *sent,
        pages.nbytes,
        pages.moved,
    )
