"""What all ranks of a group do together for one layer, in forward and in backward."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zerofit.parallel.expert.local import Graph, LocalExperts, Rows
from zerofit.parallel.expert.route import ExpertGroup, Route


class Tokens(NamedTuple):
    hidden: Tensor
    chosen: Tensor
    scores: Tensor


class Form(NamedTuple):
    """What a rank must know of the others' tokens to run its experts on them. It travels as JSON."""

    features: int
    k: int
    dtype: str
    dtype_of_scores: str
    autocast: str | None

    @classmethod
    def of(cls, tokens: Tokens) -> "Form":
        hidden, chosen, scores = tokens
        kind = hidden.device.type
        autocast = str(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else None
        return cls(hidden.shape[1], chosen.shape[1], str(hidden.dtype), str(scores.dtype), autocast)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _dtype(self.autocast) if self.autocast else None

    def no_tokens(self, device: torch.device) -> Tokens:
        return Tokens(
            torch.empty(0, self.features, dtype=_dtype(self.dtype), device=device),
            torch.empty(0, self.k, dtype=torch.int64, device=device),
            torch.empty(0, self.k, dtype=_dtype(self.dtype_of_scores), device=device),
        )


def _dtype(name: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, name.removeprefix("torch."))
    return dtype


class Kept(NamedTuple):
    """From a forward exchange, so that its backward need not send the tokens and run the experts again."""

    number: int
    """Which of the layer's exchanges it was, alike on all ranks of the group."""
    route: Route
    graph: Graph


class Gradients(NamedTuple):
    hidden: Tensor
    scores: Tensor
    weights: list[Tensor | None]
    """From the tokens of the whole group."""


class Exchange:
    def __init__(self, group: ExpertGroup, local: LocalExperts) -> None:
        self.group, self._local = group, local
        self._forwards = 0

    def _dispatch(self, tokens: Tokens) -> tuple[Route, Rows]:
        hidden, chosen, scores = tokens
        route, k = Route(self.group, chosen, self._local.count * self.group.size), chosen.shape[1]
        # In one message. The numbers of experts are exact in fp32.
        exact = torch.promote_types(scores.dtype, torch.float32)
        routing = route.dispatch(torch.cat([chosen.to(exact), scores.to(exact)], dim=1))
        own_numbers = routing[:, :k].long() - self.group.index * self._local.count
        return route, Rows(route.dispatch(hidden), own_numbers, routing[:, k:].to(scores.dtype), route.counts.pairs)

    def forward(
        self, tokens: Tokens, form: Form, weights: Sequence[Tensor], *, keeps: bool
    ) -> tuple[Tensor, Kept | None]:
        self._forwards += 1
        route, rows = self._dispatch(tokens)
        if not keeps:
            return route.combine(self._local.run(rows, weights, form.autocast_dtype)), None
        results, graph = self._local.trace(rows, weights, form.autocast_dtype)
        del rows
        return route.combine(results), Kept(self._forwards, route, graph)

    def backward(
        self, source: Tokens | Kept, gradient: Tensor, form: Form, weights: Sequence[Tensor], *, retain: bool
    ) -> Gradients:
        """All ranks give what they kept of one exchange, or all give tokens."""
        if isinstance(source, Kept):
            _, route, graph = source
        else:
            route, rows = self._dispatch(source)
            graph, retain = self._local.trace(rows, weights, form.autocast_dtype)[1], False
            del rows
        of_hidden, of_scores, *of_weights = graph.backward(route.dispatch(gradient), weights, retain=retain)
        return Gradients(route.combine(of_hidden), route.combine(of_scores), of_weights)
