"""A layer's exchanges as operations of the sequencer, so that ranks may differ in which of them they need."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zerofit.errors import ZerofitError
from zerofit.parallel.expert.exchange import Exchange, Form, Kept, Tokens
from zerofit.parallel.expert.local import running_experts


class Weights(Protocol):
    """What the sharded model does for one layer. Its lists follow the module's parameters."""

    def held(self, accumulators: Sequence[Node | None] = ()) -> AbstractContextManager[list[Tensor]]:
        """Their values, for this rank's own call. Inside, it may request an operation."""

    def gather(self) -> list[Tensor]:
        """The same, for a rank that may be anywhere else. A collective of all that share the sequencer's order."""

    def gradient_factors(self, accumulators: Sequence[Node | None]) -> list[float]:
        """By which the running backward pass multiplies their gradients. 0 for one that it does not add up."""

    def add_gradients(self, gradients: Sequence[Tensor | None], factors: Sequence[float]) -> None:
        """From other ranks' backward passes."""

    def note_backward(self) -> None:
        """From here on, a rank's gradient has a part of the others'."""

    def exchanging(self) -> AbstractContextManager[None]:
        """Around an exchange. The others may be waiting in an all-to-all, so an error inside ends the engine."""


class Order(Protocol):
    """The sequencer."""

    def register(self, operation: Any) -> int: ...

    def request(self, number: int) -> None: ...


class Header(NamedTuple):
    """What a rank wants of an exchange. Those with equal ones can share it."""

    form: Form
    kept: int = 0
    """In backward, the number of the forward exchange whose graph it still has."""
    factors: list[float] | None = None


@dataclass
class Request:
    header: Header
    tokens: Tokens
    weights: list[Tensor]
    keeps_graph: bool = False
    gradient: Tensor | None = None
    """None in forward."""
    kept: Kept | None = None
    result: Any = None


class Operations:
    """Those of one layer, in forward or in backward.

    A request first tries `together`, which runs if all ranks of the group want the same. If they do not, it goes to
    `served`. There the others take part with no tokens, from wherever they are in the sequencer.

    What always holds: no rank keeps the graph of a served forward. Its backward sends the tokens and runs them again.
    """

    def __init__(self, name: str, exchange: Exchange, weights: Weights, *, is_backward: bool) -> None:
        self.together = _Operation(name, exchange, weights, is_backward=is_backward, is_served=False)
        self.served = _Operation(name, exchange, weights, is_backward=is_backward, is_served=True)

    def run(self, request: Request) -> Any:
        self.together.ask(request)
        if request.result is None:
            request.header, request.kept, request.keeps_graph = request.header._replace(kept=0), None, False
            self.served.ask(request)
        return request.result


def register(first_to_last: Sequence[Operations], order: Order) -> None:
    """Where ranks want different operations, the sequencer takes the one that was registered last."""
    for each in reversed(first_to_last):
        each.served.join(order)
        each.together.join(order)


class _Operation:
    prefetch_depth: int | None = None

    def __init__(self, name: str, exchange: Exchange, weights: Weights, *, is_backward: bool, is_served: bool) -> None:
        self._exchange, self._weights, self._is_backward, self._is_served = exchange, weights, is_backward, is_served
        self.activity = f"the {'backward' if is_backward else 'forward'} pass of {name}"
        self._request: Request | None = None

    def join(self, order: Order) -> None:
        self._order, self._number = order, order.register(self)

    def ask(self, request: Request) -> None:
        self._request = request
        try:
            self._order.request(self._number)
        finally:
            self._request = None

    def is_due(self) -> bool:
        return self._request is not None

    def finish(self) -> None:
        """Nothing is left under way."""

    def issue(self, wanted: bool) -> None:
        request = self._request if wanted else None
        with self._weights.exchanging(), running_experts(), torch.inference_mode(False), torch.no_grad():
            if self._is_backward:
                self._weights.note_backward()
            if self._is_served:
                self._serve_the_first(request)
            else:
                self._try_together(request)

    def _try_together(self, request: Request | None) -> None:
        headers = self._all_gather(request)
        if request:
            self._request, request.result = None, self._run(request) if len(headers) == 1 else None

    def _serve_the_first(self, request: Request | None) -> None:
        """And all that want the same. Any other request stays due."""
        weights = self._weights.gather()
        header = next(filter(None, self._all_gather(request)), None)
        if request and header == request.header:
            self._request, request.result = None, self._run(request)
        elif header:
            tokens = header.form.no_tokens(weights[0].device)
            result = self._run(Request(header, tokens, weights, gradient=tokens.hidden if self._is_backward else None))
            if header.factors:
                self._weights.add_gradients(result.weights, header.factors)

    def _run(self, request: Request) -> Any:
        form, weights, keeps = request.header.form, request.weights, request.keeps_graph
        if request.gradient is None:
            return self._exchange.forward(request.tokens, form, weights, keeps=keeps)
        return self._exchange.backward(request.kept or request.tokens, request.gradient, form, weights, retain=keeps)

    def _all_gather(self, request: Request | None) -> list[Header | None]:
        """The group's distinct headers."""
        messages = self._exchange.group.all_gather([self.activity, request.header if request else None])
        if other := next((activity for activity, _ in messages if activity != self.activity), None):
            raise ZerofitError(
                f"This rank is at {self.activity}, and another at {other}. Ranks that take different paths need "
                "communication.exchange_intents."
            )
        return [Header(Form(*fields[0]), *fields[1:]) if fields else None for _, fields in messages]
