"""Stands in for the `forward` of a module of experts, and has each of its exchanges ordered by the sequencer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.early_save import save_early
from zerofit.parallel.expert.exchange import Exchange, Form, Gradients, Kept, Tokens
from zerofit.parallel.expert.local import LocalExperts, running_experts
from zerofit.parallel.expert.plan import LayerPlan
from zerofit.parallel.expert.route import ExpertGroup, tally

_KEPT = "kept_by_zerofit"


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


class _Header(NamedTuple):
    """What a rank wants of an exchange. Those with equal ones can share it."""

    form: Form
    kept: int = 0
    """In backward, the number of the forward exchange whose graph it still has."""
    factors: list[float] | None = None


@dataclass
class _Request:
    header: _Header
    tokens: Tokens
    weights: list[Tensor]
    keeps: bool = False
    """In forward, the graph; in backward, for another one."""
    gradient: Tensor | None = None
    kept: Kept | None = None
    result: Any = None


class ExpertLayer:
    """A call first tries the `together` exchange, which runs if all ranks of the group want the same. If they do not,
    it gets the `served` one. There the others take part with no tokens, from wherever they are in the sequencer.

    What always holds: a rank keeps nothing of a served forward. Its backward sends the tokens and runs them again.
    """

    def __init__(
        self, plan: LayerPlan, group: ExpertGroup, weights: Weights, device: torch.device, forward: Callable[..., Any]
    ) -> None:
        self.plan, self.group, self.weights, self._device = plan, group, weights, device
        self._local = LocalExperts(plan, group.size, forward)
        self._full_shapes = [
            plan.splits[each].shape if each in plan.splits else None for each in self._local.parameters
        ]
        self._exchange = Exchange(group, self._local)
        self.forwards = [_Operation(self, is_backward=False, is_served=served) for served in (False, True)]
        self.backwards = [_Operation(self, is_backward=True, is_served=served) for served in (False, True)]
        self.tokens_per_expert = torch.zeros(plan.count, dtype=torch.int64, device=device)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        are_whole = [
            each.shape == shape for each, shape in zip(self._local.parameters, self._full_shapes, strict=True) if shape
        ]
        if any(are_whole):
            return self._run_whole(args, kwargs, are_all_here=all(are_whole))
        return self.plan.interface.from_model(self.plan, self._run, args, kwargs)

    def _run(self, hidden: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
        tokens, parameters = Tokens(hidden, chosen.long(), scores), self._local.parameters
        if self.plan.module.training and not torch_internals.inside_autograd():  # not again in a recomputation
            self.tokens_per_expert += tally(tokens.chosen.reshape(-1, 1), self.plan.count)[:, 0]
        anchor = next((each for each in (hidden, scores, *parameters) if each.requires_grad), None)
        if anchor is None or not torch.is_grad_enabled():
            with torch.no_grad():
                return self.forward(tokens, keeps=False)[0]
        # The experts' graph hangs on a saved tensor's memory. So it lives just as long, under a checkpoint too.
        holder = torch.empty(1, device="cpu")
        output: Tensor = _Experts.apply(self, holder, save_early([*tokens, holder], anchor), *tokens, *parameters)
        return output

    def forward(self, tokens: Tokens, *, keeps: bool) -> tuple[Tensor, Kept | None]:
        with self.weights.held() as weights:
            result: tuple[Tensor, Kept | None] = _ask(
                self.forwards, _Request(_Header(Form.of(tokens)), tokens, weights, keeps)
            )
        return result

    def backward(self, tokens: Tokens, form: Form, kept: Kept | None, gradient: Tensor, nodes: list[Any]) -> Gradients:
        with self.weights.held(nodes) as weights:
            header = _Header(form, kept.number if kept else 0, self.weights.gradient_factors(nodes))
            request = _Request(header, tokens, weights, torch_internals.is_graph_retained(), gradient, kept)
            gradients: Gradients = _ask(self.backwards, request)
        return gradients

    def run_for_request(self, request: _Request) -> Any:
        """This rank's side of an exchange."""
        form, weights, gradient = request.header.form, request.weights, request.gradient
        if gradient is None:
            return self._exchange.forward(request.tokens, form, weights, keeps=request.keeps)
        return self._exchange.backward(request.kept or request.tokens, gradient, form, weights, retain=request.keeps)

    def serve(self, header: _Header, weights: list[Tensor], *, is_backward: bool) -> None:
        tokens = header.form.no_tokens(self._device)
        result = self.run_for_request(
            _Request(header, tokens, weights, gradient=tokens.hidden if is_backward else None)
        )
        if header.factors:
            self.weights.add_gradients(result.weights, header.factors)

    def close(self) -> None:
        self.forwards.clear()
        self.backwards.clear()

    def _run_whole(self, args: Any, kwargs: Any, *, are_all_here: bool) -> Tensor:
        """Inside engine.gathered(), where one rank may run the model alone."""
        name, parameters = self.plan.name, self._local.parameters
        if not are_all_here:
            raise ZerofitError(f"{name} cannot run while only some of its weights are in engine.gathered(). Pass all.")
        with self._local.using([parameter.detach() for parameter in parameters]):
            output = self._local.forward(*args, **kwargs)
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters):
            output.requires_grad_().register_hook(_refuse_backward)
        return output


def _refuse_backward(_gradient: Tensor) -> NoReturn:
    raise ZerofitError("Experts that ran inside engine.gathered() get no gradient. Run that forward pass outside it.")


def _ask(operations: list["_Operation"], request: _Request) -> Any:
    together, served = operations
    together.ask(request)
    if request.result is None:
        request.header, request.kept = request.header._replace(kept=0), None
        request.keeps = False
        served.ask(request)
    return request.result


def register(layers: Sequence[ExpertLayer], order: Order) -> None:
    """Where ranks want different operations, the one that was registered last goes first. So those that are behind
    catch up: forward before backward, and each in the order of its layers."""
    first_to_last = [each for layer in layers for each in layer.forwards]
    first_to_last += [each for layer in reversed(layers) for each in layer.backwards]
    for operation in reversed(first_to_last):
        operation.join(order)


class _Operation:
    """One of a layer's exchanges, as the sequencer sees it."""

    prefetch_depth: int | None = None

    def __init__(self, layer: ExpertLayer, *, is_backward: bool, is_served: bool) -> None:
        self._layer, self._is_backward, self._is_served = layer, is_backward, is_served
        self.activity = f"the {'backward' if is_backward else 'forward'} pass of {layer.plan.name}"
        self._request: _Request | None = None

    def join(self, order: Order) -> None:
        self._order, self._number = order, order.register(self)

    def ask(self, request: _Request) -> None:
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
        layer, request = self._layer, self._request if wanted else None
        with layer.weights.exchanging(), running_experts(), torch.inference_mode(False), torch.no_grad():
            if self._is_backward:
                layer.weights.note_backward()
            gathered = layer.weights.gather() if self._is_served else []
            headers = self._all_gather(request.header if request else None)
            if self._is_served:
                header = next(filter(None, headers), None)
            else:
                header = headers[0] if len(headers) == 1 else None
                self._request = None if wanted else self._request  # it is tried only once
            if request and header == request.header:
                self._request, request.result = None, layer.run_for_request(request)
            elif header:
                layer.serve(header, gathered, is_backward=self._is_backward)

    def _all_gather(self, mine: _Header | None) -> list[_Header | None]:
        messages = self._layer.group.all_gather([self.activity, mine])
        if other := next((activity for activity, _ in messages if activity != self.activity), None):
            raise ZerofitError(
                f"This rank is at {self.activity}, and another at {other}. Ranks that take different paths need "
                "communication.exchange_intents."
            )
        return [_Header(Form(*fields[0]), *fields[1:]) if fields else None for _, fields in messages]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, layer: ExpertLayer, holder: Tensor, saved: Tensor, *inputs: Tensor) -> Tensor:
        tokens, context.parameters = Tokens(*inputs[:3]), inputs[3:]
        context.layer, context.save, context.form = layer, saved.grad_fn, Form.of(tokens)
        context.versions = _versions(context.parameters)
        output, vars(holder.untyped_storage())[_KEPT] = layer.forward(tokens, keeps=True)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        name = context.layer.plan.name
        if torch.is_grad_enabled():
            raise ZerofitError(f"Under expert_parallel, {name} cannot be differentiated twice, as create_graph asks.")
        if _versions(context.parameters) != context.versions:
            raise ZerofitError(
                f"The weights of {name} were modified by an inplace operation, such as engine.step(), between a "
                "forward pass and its backward. Run the backward first, or the forward again."
            )
        *tokens, holder = context.save.saved_tensors
        kept = vars(holder.untyped_storage()).get(_KEPT)
        accumulators = [node for node, _ in context.next_functions[-len(context.parameters) :]]
        found = context.layer.backward(Tokens(*tokens), context.form, kept, gradient, accumulators)
        return None, None, None, found.hidden, None, found.scores, *found.weights


def _versions(parameters: Sequence[Tensor]) -> list[int]:
    with torch_internals.unguarded():
        return list(map(torch_internals.version_of, parameters))
