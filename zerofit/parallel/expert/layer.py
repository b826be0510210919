"""Stands in for the `forward` of a module of experts, as one node of the model's graph."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.early_save import save_early
from zerofit.parallel.expert.exchange import Exchange, Form, Gradients, Kept, Tokens
from zerofit.parallel.expert.local import LocalExperts
from zerofit.parallel.expert.operations import Header, Operations, Request, Weights
from zerofit.parallel.expert.plan import LayerPlan
from zerofit.parallel.expert.route import ExpertGroup, tally

_KEPT = "kept_by_zerofit"


class ExpertLayer:
    def __init__(
        self, plan: LayerPlan, group: ExpertGroup, weights: Weights, device: torch.device, forward: Callable[..., Any]
    ) -> None:
        self.plan, self._weights, self._local = plan, weights, LocalExperts(plan, group.size, forward)
        self._splits = [plan.splits.get(parameter) for parameter in self._local.parameters]
        exchange = Exchange(group, self._local)
        self.in_forward = Operations(plan.name, exchange, weights, is_backward=False)
        self.in_backward = Operations(plan.name, exchange, weights, is_backward=True)
        self.tokens_per_expert = torch.zeros(plan.count, dtype=torch.int64, device=device)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        with_splits = zip(self._local.parameters, self._splits, strict=True)
        are_whole = [parameter.shape == split.shape for parameter, split in with_splits if split]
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
        with self._weights.held() as weights:
            output, kept = self.in_forward.run(Request(Header(Form.of(tokens)), tokens, weights, keeps))
        return output, kept

    def backward(self, tokens: Tokens, form: Form, kept: Kept | None, gradient: Tensor, nodes: list[Any]) -> Gradients:
        """`nodes` accumulate the parameters' gradients."""
        with self._weights.held(nodes) as weights:
            header = Header(form, kept.number if kept else 0, self._weights.gradient_factors(nodes))
            request = Request(header, tokens, weights, torch_internals.is_graph_retained(), gradient, kept)
            gradients: Gradients = self.in_backward.run(request)
        return gradients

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
