"""Runs this rank's experts on the rows that it has received, by the model's own code.

Their graph is apart from the model's, since its rows belong to other ranks' losses too. It refers to no weights, which
may be resharded before its backward.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge, saved_tensors_hooks

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.expert.plan import LayerPlan
from zerofit.parallel.expert.route import add_up_rows
from zerofit.zero.guard import nan_like


class _OfThread(threading.local):
    runs_experts = False


_running = _OfThread()


def is_running_experts() -> bool:
    return _running.runs_experts


@contextmanager
def running_experts() -> Iterator[None]:
    _running.runs_experts = True
    try:
        yield
    finally:
        _running.runs_experts = False


class Rows(NamedTuple):
    hidden: Tensor
    chosen: Tensor
    """All that each row's token chose, with this rank's first expert as 0."""
    scores: Tensor
    pairs: int


class _View(NamedTuple):
    """Of a weight's memory."""

    weight: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Graph:
    """From some rows and the weights to the experts' result."""

    def __init__(self, rows: Rows, weights: Sequence[Tensor], trainable: Sequence[bool]) -> None:
        self._weights: list[Tensor] = []
        """Only while it runs."""
        self._output: GradientEdge | None = None
        inputs = zip((rows.hidden, rows.scores, *weights), (True, True, *trainable), strict=True)
        self._leaves = [each.detach().requires_grad_(needs) for each, needs in inputs]

    def forward(self, function: Callable[..., Tensor]) -> Tensor:
        weights = self._weights  # the hooks must not refer to this object, which holds them
        weights[:] = self._leaves[2:]

        def pack(tensor: Tensor) -> Tensor | _View:
            storage = torch_internals.storage_id(tensor)
            for at, weight in enumerate(weights):
                if torch_internals.storage_id(weight) == storage:
                    offset = int(tensor.storage_offset() - weight.storage_offset())
                    return _View(at, tensor.shape, tensor.stride(), offset)
            return tensor.detach()

        def unpack(saved: Tensor | _View) -> Tensor:
            if isinstance(saved, Tensor):
                return saved
            weight = weights[saved.weight]
            return weight.as_strided(saved.shape, saved.strides, weight.storage_offset() + saved.offset)

        with torch.enable_grad(), saved_tensors_hooks(pack, unpack):
            output = function(*self._leaves)
        self._output = get_gradient_edge(output) if output.requires_grad else None
        weights.clear()
        for leaf in self._leaves:  # the graph holds them, and must not hold their memory
            leaf.data = nan_like(leaf)
        return output.detach()

    def backward(self, gradient: Tensor, weights: Sequence[Tensor], *, retain: bool) -> list[Any]:
        """For the hidden states, the scores, and each weight; None for one that is frozen or unused."""
        wanted = [leaf for leaf in self._leaves if leaf.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(wanted)
        if self._output:
            self._weights[:] = weights
            with torch.autocast(gradient.device.type, enabled=False), torch.autograd.set_multithreading_enabled(False):
                found = torch.autograd.grad([self._output], wanted, [gradient], retain, allow_unused=True)
            self._weights.clear()
        by_leaf = dict(zip(wanted, found, strict=True))
        for leaf in (leaf for leaf in self._leaves[:2] if by_leaf[leaf] is None):  # other ranks wait for these two
            by_leaf[leaf] = leaf.new_zeros(leaf.shape)
        return [by_leaf.get(leaf) for leaf in self._leaves]


class LocalExperts:
    def __init__(self, plan: LayerPlan, ranks: int, forward: Callable[..., Tensor]) -> None:
        self._plan, self.forward, self.count = plan, forward, plan.count // ranks
        self._experts = plan.interface.to_module(plan.module, forward)
        self._is_tried = False

    @property
    def parameters(self) -> list[Tensor]:
        return list(self._plan.module.parameters())

    @contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """In place of its `parameters`."""
        of_parameter: dict[Tensor, Tensor] = dict(zip(self.parameters, weights, strict=True))
        with ExitStack() as exits:
            for module in self._plan.module.modules():
                own, _ = torch_internals.members_of(module)
                exits.callback(own.update, dict(own))
                own.update({name: of_parameter[each] for name, each in own.items() if each is not None})
            yield

    def run(self, rows: Rows, weights: Sequence[Tensor], autocast: torch.dtype | None) -> Tensor:
        """For each row, the weighted sum of the results of its experts here."""
        hidden, chosen, scores, pairs = rows
        row, slot = ((chosen >= 0) & (chosen < self.count)).nonzero_static(size=pairs).T
        inputs = hidden[row], chosen[row, slot, None], scores[row, slot, None]
        if not pairs:  # grouped products need a row, and the weights a gradient of zeros, as they have in one process
            inputs = hidden.new_ones(1, hidden.shape[1]), chosen.new_zeros(1, 1), scores.new_ones(1, 1)
        with ExitStack() as exits:
            exits.enter_context(self.using(weights))
            exits.callback(setattr, self._plan.module, "num_experts", self._plan.count)
            vars(self._plan.module)["num_experts"] = self.count
            exits.enter_context(torch.autocast(hidden.device.type, autocast, bool(autocast), cache_enabled=False))
            exits.enter_context(self._refusing_randomness(hidden.device))
            results = self._experts(*inputs)
        if not isinstance(results, Tensor) or results.numel() != inputs[0].numel():
            raise self._refusal("it must return one tensor with the shape of its hidden states")
        of_pairs = (results if pairs else results[:0]).reshape(pairs, hidden.shape[1])
        return add_up_rows(of_pairs.to(hidden.dtype), row, len(hidden))

    def trace(self, rows: Rows, weights: Sequence[Tensor], autocast: torch.dtype | None) -> tuple[Tensor, Graph]:
        graph = Graph(rows, weights, [parameter.requires_grad for parameter in self.parameters])
        output = graph.forward(lambda x, scores, *own: self.run(rows._replace(hidden=x, scores=scores), own, autocast))
        return output, graph

    @contextmanager
    def _refusing_randomness(self, device: torch.device) -> Iterator[None]:
        tries = self._plan.module.training and not self._is_tried
        before = _random_state(device) if tries else None
        yield
        if tries and before != _random_state(device):
            raise self._refusal("it draws random numbers, and backward may run it again. Apply dropout to its result")
        self._is_tried |= tries

    def _refusal(self, why: str) -> ZerofitError:
        return ZerofitError(f"expert_parallel cannot serve {self._plan.name}: {why}.")


def _random_state(device: torch.device) -> bytes:
    with torch_internals.unseen_by_modes():
        return (torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()).numpy().tobytes()
