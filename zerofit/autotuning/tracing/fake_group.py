"""Groups and an offload for a fake pass. Their moves have the right shapes, and count the bytes they would take."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit.parallel.expert.route import Counts, ExpertGroup
from zerofit.parallel.group import Axis, Placement, TensorGroup
from zerofit.parallel.sequence.split import SequenceGroup
from zerofit.zero.storage.pages import Pages, page_sizes
from zerofit.zero.storage.stores import Store


class PlannedGroup(TensorGroup):
    def __init__(self, size: int) -> None:
        self.size, self.index = size, 0
        self.sent, self.calls = 0.0, 0
        self._chunks: Any = WeakIdKeyDictionary()

    def redistribute(self, local: Tensor, source: Placement, target: Placement, axis: Axis | None = None) -> Tensor:
        full = axis.shape_of(local) if axis else local.shape
        # An all-reduce is a reduce-scatter and then an all-gather.
        passes = (source in (Placement.PARTIAL, Placement.PARTIAL_MAX)) + (target is Placement.REPLICATED)
        self.sent += passes * full.numel() * local.element_size() * (self.size - 1) / self.size
        self.calls += passes > 0
        is_cut = axis and target is Placement.SHARDED
        return local.new_empty(
            Axis(axis.dim, math.ceil(axis.length / self.size)).shape_of(local) if axis and is_cut else full
        )

    def wrap(self, chunk: Tensor, axis: Axis) -> Tensor:
        self._chunks[chunk] = axis
        return chunk

    def unwrap(self, tensor: Any, dim: int) -> tuple[Tensor, Axis] | None:
        return (tensor, self._chunks[tensor]) if tensor in self._chunks else None

    def enter_own_randomness(self) -> None:
        """Fake tensors draw nothing."""

    leave_own_randomness = enter_own_randomness


class PlannedSequenceGroup(SequenceGroup):
    def __init__(self, size: int) -> None:
        self.size, self.index, self.sent, self.calls = size, 0, 0, 0

    def check_in_step(self, what: str) -> None:
        """There is no other rank."""

    def exchange(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int]) -> Tensor:
        self.sent += sum(sent_sizes[1:]) * sent.element_size()
        self.calls += 1
        return sent.new_empty(sum(sizes))


class PlannedExpertGroup(ExpertGroup):
    """Each token chooses its experts at random. With no other rank to wait for, it is also their `Order`."""

    def __init__(self, size: int) -> None:
        self.size, self.index, self.sent, self.calls = size, 0, 0, 0
        self._operations: list[Any] = []

    def all_gather(self, message: Any) -> list[Any]:
        return [message]

    def count(self, pairs: Tensor, k: int, experts: int) -> Counts:
        tokens, misses = pairs.shape[1], math.comb(experts - experts // self.size, k) / math.comb(experts, k)
        rows = [round(tokens * (1 - misses))] * self.size
        return Counts(rows, rows, tokens * k)

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        self.sent += rows[sent[0] :].nbytes
        self.calls += 1
        return rows.new_empty(sum(received), *rows.shape[1:])

    def register(self, operation: Any) -> int:
        self._operations.append(operation)
        return len(self._operations) - 1

    def request(self, number: int) -> None:
        self._operations[number].issue(True)


class PlannedExpertWeights:
    """The trace's stand-ins, which are never resharded."""

    def __init__(self, _name: str, module: nn.Module) -> None:
        self._module = module

    @contextmanager
    def held(self, accumulators: Sequence[Any] = ()) -> Iterator[list[Tensor]]:
        yield self.gather()

    def gather(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self._module.parameters()]

    def gradient_factors(self, accumulators: Sequence[Any]) -> list[float]:
        return [1.0] * len(accumulators)

    def add_gradients(self, gradients: Sequence[Tensor | None], factors: Sequence[float]) -> None:
        """No other rank has any."""

    def note_backward(self) -> None:
        """Nothing is reduced."""

    def exchanging(self) -> AbstractContextManager[None]:
        return nullcontext()


class PlannedPages(Pages):
    def __init__(self) -> None:
        self.nbytes = self.moved = 0

    def take(self, count: int) -> list[Store]:
        self.nbytes += sum(page_sizes(count))
        return []

    def move(self, pages: list[Store], raw: Tensor, *, writes: bool) -> "Future[None]":
        self.moved += raw.nbytes
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def close(self) -> None:
        """It holds nothing."""
