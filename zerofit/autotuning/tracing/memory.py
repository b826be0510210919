"""Follows every tensor of one pass, on real or fake tensors: when it is made and freed, and which block keeps it."""

import bisect
import functools
import itertools
import math
import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.autotuning.activations import HEAP_SIZES, Load
from zerofit.autotuning.tracing.timeline import (
    ATTENTION,
    COLUMNS,
    FIXED,
    MATMULS,
    PER_SAMPLE,
    BlockCall,
    Timeline,
    no_bytes,
)
from zerofit.engine.blocks.replay import IN_SECOND_PASS
from zerofit.engine.blocks.selective import is_kept
from zerofit.tiling.tiles import is_in_one_of_several
from zerofit.zero.hooks import ModuleHook, tensors_in
from zerofit.zero.plan.units import ROOT

# What autograd does to a parameter's gradient on its way: summing the uses of a tied one, and undoing autocast.
_ON_THE_WAY = (torch.ops.aten.add.Tensor, torch.ops.aten._to_copy.default, torch.ops.aten.clone.default)
# glibc maps anything as large by itself, and gives it back when it is freed.
_MAPPED_BYTES = 1 << 25
_SHARES = 16  # the gradients that are still to come are counted in so many steps, rounded down


@dataclass(eq=False)
class _Allocation:
    size: int
    born: int
    is_recomputed: bool
    fixed: bool
    """Whether its size is the same for any micro-batch."""
    sources: list["_Allocation"]
    died: float = math.inf
    is_output: bool = False

    @property
    def column(self) -> int:
        return FIXED if self.fixed else PER_SAMPLE


@dataclass
class _Record:
    start: int = 0
    calls: list[BlockCall] = field(default_factory=list)
    gradients: list[tuple[int, int, int]] = field(default_factory=list)
    """The tick of each arrival, its unit and its bytes."""


def _turns(calls: list[BlockCall], end: int) -> list[int]:
    """The ticks at which backward goes on to another block."""
    return [*sorted(call.reached for call in calls if call.reached), end]


def _tensors(value: Any) -> list[Tensor]:
    leaves = torch_internals.tree_leaves(value)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


class MemoryTracer(torch_internals.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, blocks: Sequence[nn.Module], unit_of: Mapping[Tensor, int], device: torch.device) -> None:
        super().__init__()
        self._blocks, self._unit_of, self._device = blocks, unit_of, device
        self._ticks = itertools.count()
        self._all: list[_Allocation] = []
        self._live: dict[int | None, _Allocation] = {}
        self._record, self._exits = _Record(), ExitStack()

    def begin(self) -> None:
        for index, block in enumerate(self._blocks):
            enter = ModuleHook(functools.partial(self._enter, index), boundary=True)
            self._exits.enter_context(block.register_forward_pre_hook(enter, with_kwargs=True))
            leave = ModuleHook(self._leave, boundary=True)  # first, before a split sequence's output is wrapped
            self._exits.enter_context(block.register_forward_hook(leave, prepend=True))
        with torch_internals.unguarded():
            for parameter, unit in self._unit_of.items():
                if parameter.requires_grad:
                    self._exits.enter_context(parameter.register_hook(functools.partial(self._arrive, unit)))
        # Under a mode, torch.compile would give up on a function for good.
        self._exits.enter_context(torch.compiler.set_stance("force_eager"))
        self._exits.enter_context(self)

    def next_pass(self) -> None:
        """Forget the pass so far, except for what it leaves alive."""
        self._record = _Record(next(self._ticks))

    def end(self) -> None:
        self._exits.close()

    @property
    def live_bytes(self) -> int:
        return sum(allocation.size for allocation in self._live.values() if allocation.died == math.inf)

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_internals.unguarded():
            result = operation(*args, **(kwargs or {}))
            if hasattr(operation, "_schema") and torch_internals.allocates_outputs(operation):
                self._note(operation, _tensors((args, kwargs)), _tensors(result))
                self._note_kept(operation, args, kwargs or {}, result)
        return result

    def _note_kept(self, operation: Any, args: Any, kwargs: Any, result: Any) -> None:
        calls = self._record.calls
        if calls and not calls[-1].left and is_kept("matmuls", operation, args, kwargs):
            column = ATTENTION if is_kept("attention", operation, args, kwargs) else MATMULS
            calls[-1].kept[column] += sum(tensor.nbytes for tensor in _tensors(result))

    def _note(self, operation: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        keys = [torch_internals.storage_id(tensor) for tensor in inputs]
        sources = [self._live[key] for key in keys if key in self._live] if operation in _ON_THE_WAY else []
        weights = [isinstance(tensor, nn.Parameter) for tensor in inputs]
        fixed = bool(inputs) and (all(weights) or sum(source.fixed for source in sources) == len(inputs))
        fixed = fixed or is_in_one_of_several()
        for tensor in outputs:
            key = torch_internals.storage_id(tensor)
            if key is None or key in keys or key in self._live or tensor.device.type != self._device.type:
                continue
            storage = tensor.untyped_storage()
            allocation = _Allocation(storage.nbytes(), next(self._ticks), IN_SECOND_PASS.get(), fixed, sources)
            self._all.append(allocation)
            self._live[key] = allocation
            weakref.finalize(storage, self._free, key).atexit = False

    def _free(self, key: int) -> None:
        allocation = self._live.pop(key)
        allocation.died = min(allocation.died, next(self._ticks))

    def _enter(self, index: int, _block: nn.Module, args: Any, kwargs: Any) -> None:
        if not torch_internals.inside_autograd():
            hidden = [self._live.get(torch_internals.storage_id(each)) for each in _tensors((args, kwargs))[:1]]
            size = sum(allocation.size for allocation in hidden if allocation)
            self._record.calls.append(BlockCall(index, next(self._ticks), size))

    def _leave(self, _block: nn.Module, _args: Any, output: Any) -> None:
        call = next((call for call in reversed(self._record.calls) if not call.left), None)
        if not call or torch_internals.inside_autograd():
            return
        call.left = next(self._ticks)
        for tensor in tensors_in(output, depth=1):
            if allocation := self._live.get(torch_internals.storage_id(tensor)):
                allocation.is_output = True
                call.output_bytes += allocation.size
            if tensor.grad_fn:
                tensor.grad_fn.register_prehook(functools.partial(self._reach, call))

    def _reach(self, call: BlockCall, _gradients: Any) -> None:
        call.reached = call.reached or next(self._ticks)

    def _arrive(self, unit: int, gradient: Tensor | None) -> None:
        """From here on a gradient is the engine's, and how long it lives depends on the stage."""
        if gradient is None or not (allocation := self._live.get(torch_internals.storage_id(gradient))):
            return
        allocation.died = next(self._ticks)
        self._record.gradients.append((next(self._ticks), unit, allocation.size))
        on_the_way = [allocation]
        while on_the_way:
            (allocation := on_the_way.pop()).fixed = True
            on_the_way += allocation.sources

    def timeline(self, micro_batch: int, recomputed: int, *, with_heap: bool = False) -> Timeline:
        """Given the size of the pass that was traced, and how many blocks it recomputed."""
        end, threshold = next(self._ticks), os.environ.get("MALLOC_MMAP_THRESHOLD_", "")
        mapped = int(threshold) if threshold.isdecimal() else _MAPPED_BYTES

        def in_the_heap(size: int) -> int:
            scale = size / micro_batch
            small = [each for each in self._all if each.size * (1 if each.fixed else scale) < mapped]
            live = _timeline(small, self._record, end, micro_batch, recomputed).recomputing(len(self._blocks)).live
            return int((live[self._record.start :] @ Load(scale).weights).max())

        heap = tuple(map(in_the_heap, HEAP_SIZES)) if with_heap else ()
        return _timeline(self._all, self._record, end, micro_batch, recomputed)._replace(heap=heap)


def _saved_by(allocations: list[_Allocation], call: BlockCall, until: int, *, recomputed: bool) -> np.ndarray:
    """What the call keeps for its backward if it is not recomputed."""

    def born_between(start: int, stop: int) -> list[_Allocation]:
        first, last = (bisect.bisect(allocations, tick, key=lambda each: each.born) for tick in (start, stop))
        return allocations[first:last]

    assert call.reached
    if recomputed:  # what its second pass has made is still there when backward next allocates
        made = [each for each in born_between(call.reached, until) if each.is_recomputed]
        after = born_between(made[-1].born, until) if made else []
        kept = [each for each in made if each.died > (after[0].born if after else until)]
    else:
        made = born_between(call.entered, call.left)
        kept = [each for each in made if each.died > call.reached and not each.is_output]
    saved = no_bytes()
    for each in kept:
        saved[each.column] += each.size
    return saved


def _timeline(allocations: list[_Allocation], record: _Record, end: int, micro_batch: int, recomputed: int) -> Timeline:
    changes = np.zeros((end + 1, len(COLUMNS)), dtype=np.int64)
    for allocation in allocations:
        changes[allocation.born, allocation.column] += allocation.size
        changes[int(min(allocation.died, end)), allocation.column] -= allocation.size
    live, turns = changes.cumsum(0)[:end], _turns(record.calls, end)
    waiting, calls = np.zeros_like(live), list(map(replace, record.calls))
    for tick, unit, size in record.gradients:
        waiting[tick : end if unit == ROOT else turns[bisect.bisect(turns, tick)], FIXED] += size
    for call in calls:
        if call.reached:
            until = turns[bisect.bisect(turns, call.reached)]
            call.saved = _saved_by(allocations, call, until, recomputed=call.block < recomputed)
    return Timeline(live, waiting, calls, list(_spans_by_gradients(record, end)), recomputed, micro_batch)


def _spans_by_gradients(record: _Record, end: int) -> Iterator[tuple[slice, float]]:
    """The pass in spans, each with the share of the gradients that comes after it. A unit's counts from its first."""
    sizes, first_ticks = Counter[int](), dict[int, int]()
    for tick, unit, size in record.gradients:
        sizes[unit] += size
        first_ticks.setdefault(unit, tick)
    start, share, left = record.start, 1.0, sizes.total()
    for unit, tick in first_ticks.items():
        left -= sizes[unit]
        if (lower := _SHARES * left // (sizes.total() or 1) / _SHARES) < share:
            yield slice(start, tick), share
            start, share = tick, lower
    yield slice(start, end), 0
