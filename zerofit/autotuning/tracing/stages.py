"""What each stage of a pipeline holds and sends, from one traced pass of the whole model."""

import functools
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.autotuning.activations import Load, Peak
from zerofit.autotuning.tracing.timeline import Timeline
from zerofit.engine.build.pipeline import has_own_graph
from zerofit.integrations.hugging_face import pipeline as hugging_face
from zerofit.parallel.pipeline.plan import PipelinePlan
from zerofit.parallel.pipeline.schedule import Schedule
from zerofit.parallel.pipeline.weight_gradients import is_linear


@contextmanager
def noting_products(model: nn.Module, pipeline: PipelinePlan | None) -> Iterator[Counter[int]]:
    """By block, the bytes that the linear layers' weight gradients need: their inputs, and their outputs' gradients."""
    sizes: Counter[int] = Counter()
    last_input: Any = None

    def note(block: int, _layer: nn.Module, args: Any, output: Tensor) -> None:
        nonlocal last_input
        if args[0].requires_grad and not (torch_internals.inside_autograd() or has_own_graph()):
            is_shared = last_input and last_input() is args[0]  # as by queries, keys and values
            last_input = weakref.ref(args[0])
            sizes[block] += output.nbytes + (0 if is_shared else args[0].nbytes)

    with ExitStack() as exits:
        numbers = {each: at for at, block in enumerate(pipeline.blocks if pipeline else ()) for each in block.modules()}
        for layer in model.modules() if pipeline else ():
            if is_linear(layer, hugging_face) and layer.weight.requires_grad:
                block = numbers.get(layer, max(numbers.values()))  # the head
                exits.enter_context(layer.register_forward_hook(functools.partial(note, block)))
        yield sizes


class _Virtual(NamedTuple):
    """Bytes of one micro-batch in one virtual stage."""

    kept: int
    """From its forward to its backward."""
    peak: int
    """While either runs."""
    products: int
    output: int


class StageTrace:
    def __init__(
        self, plan: PipelinePlan, traced_blocks: Sequence[nn.Module], timeline: Timeline, products: Counter[int]
    ) -> None:
        by_module = {traced_blocks[call.block]: call for call in timeline.calls}
        self._plan, self._timeline, self._products = plan, timeline, products
        self._calls = [by_module.get(block) for block in plan.blocks]

    def share_of_blocks(self, stage: int) -> float:
        count = len(self._plan.blocks)
        return sum(self._plan.stage_of(block) == stage for block in range(count)) / count

    def _virtual(self, number: int, load: Load, *, sharded: bool) -> _Virtual:
        blocks, (live, waiting, *_) = self._plan.blocks_of(number), self._timeline
        micro = load.micro_batch / self._timeline.micro_batch
        weights = load._replace(micro_batch=micro).weights
        calls = [call for call in self._calls[blocks.start : blocks.stop] if call]
        earlier = [call for call in self._calls[: blocks.start] if call]
        live, waiting, is_last = live @ weights, waiting @ weights * sharded, blocks.stop == len(self._calls)
        start = calls[0].entered if earlier else 0
        end = (earlier and earlier[-1].reached) or len(live)
        # What earlier stages keep is not here. The input is, and so are the masks, which each stage makes.
        elsewhere = live[start] - live[earlier[0].entered] if earlier else 0
        own = np.r_[start:end] if is_last else np.r_[start : calls[-1].left + 1, calls[-1].reached or end : end]
        output = 0 if is_last else int(calls[-1].output_bytes * micro)
        of_later = waiting[own] - (0 if is_last else waiting[(calls[-1].reached or end) - 1]) * (own > calls[-1].left)
        kept, peak = live[calls[-1].left] - elsewhere - output, (live[own] + of_later.clip(0)).max() - elsewhere
        return _Virtual(int(kept), int(peak), int(micro * sum(self._products[block] for block in blocks)), output)

    def peak(self, schedule: Schedule, stage: int, load: Load, *, sharded: bool) -> tuple[int, int]:
        """The bytes of its activations, and of the most that one pass takes."""
        numbers = range(stage, len(self._plan.starts), self._plan.stages)
        virtuals = {number: self._virtual(number, load, sharded=sharded) for number in numbers}
        held = most = 0
        for kind, number, _ in schedule.actions_of(stage):
            kept, peak, products, output = virtuals[number]
            products *= schedule.puts_off_weights(stage)
            if kind == "forward":
                most, held = max(most, held + peak + output), held + kept
            elif kind == "backward":
                most, held = max(most, held - kept + max(peak, products) + output), held - kept + products
            else:
                held -= products
        return most, max(each.peak for each in virtuals.values())

    def peaks(self, schedule: Schedule, *, sharded: bool) -> list[Peak]:
        """One for each stage, as if its peak stayed at one moment."""
        loads = Load(1), Load(2), Load(1, "attention"), Load(1, "matmuls"), Load(1, offloads=True)
        peaks = []
        for stage in range(self._plan.stages):
            one, two, attention, both, away = (self.peak(schedule, stage, each, sharded=sharded)[0] for each in loads)
            peaks.append(Peak(2 * one - two, two - one, 0, attention - one, both - attention, one - away))
        return peaks

    def sent(self, stage: int) -> Counter[int]:
        """For the traced samples, by the stage that gets them: outputs to the next, and their gradients back."""
        sent: Counter[int] = Counter()
        for start in self._plan.starts[1:]:
            call, ends = self._calls[start - 1], (self._plan.stage_of(start - 1), self._plan.stage_of(start))
            if call and stage == ends[0]:
                sent[ends[1]] += call.output_bytes
            if call and stage == ends[1] and call.reached:
                sent[ends[0]] += call.output_bytes
        return sent
