"""Splits backward in two. An earlier stage waits only for the gradient of the input, so those of the linear layers'
weights are made later, when the stage would idle. Other gradients are made at once."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.parallel.pipeline.absent import Absent
from zerofit.parallel.pipeline.plan import ModelLibrary
from zerofit.zero.hooks import WrappedMethod


class _Weight(NamedTuple):
    edge: GradientEdge
    dtype: torch.dtype
    is_transposed: bool


class Product(NamedTuple):
    """All that one weight's gradient needs. That is not the weight, so nothing is gathered for it."""

    weight: _Weight
    input: Tensor
    gradient: Tensor
    """Of the output."""

    @torch.no_grad()
    def add_up(self) -> None:
        inputs, gradients = (each.reshape(-1, each.shape[-1]) for each in (self.input, self.gradient))
        inputs = inputs.to(gradients.dtype).conj()
        product = inputs.T @ gradients if self.weight.is_transposed else gradients.T @ inputs
        torch.autograd.backward([self.weight.edge], [product.to(self.weight.dtype)])


def is_linear(module: nn.Module, library: ModelLibrary) -> bool:
    return type(module).forward is nn.Linear.forward or library.is_transposed_linear(module)


class WeightGradients:
    def __init__(self, model: nn.Module, library: ModelLibrary, has_own_graph: Callable[[], bool]) -> None:
        """`has_own_graph` is true where code such as a tile's takes the weights' gradients itself."""
        self._has_own_graph, self._exits = has_own_graph, ExitStack()
        self._products: list[Product] | None = None
        for module in model.modules():
            if is_linear(module, library) and "forward" not in vars(module):
                run = functools.partial(self._run, module, library.is_transposed_linear(module))
                self._exits.callback(WrappedMethod(module, "forward", functools.partial(functools.partial, run)).remove)

    def remove(self) -> None:
        self._exits.close()

    @contextmanager
    def into(self, products: list[Product]) -> Iterator[None]:
        """Around a backward pass, which adds what it puts off to the list."""
        self._products = products
        try:
            yield
        finally:
            self._products = None

    def _run(self, module: Any, is_transposed: bool, forward: Callable[..., Any], input: Tensor) -> Any:
        weight = torch_internals.members_of(module)[0].get("weight")  # a parametrisation must not run twice
        is_on_the_way = torch.is_grad_enabled() and type(input) is Tensor and input.requires_grad
        if weight is None or not (is_on_the_way and weight.requires_grad) or self._has_own_graph():
            return forward(input)
        if isinstance(values := weight.detach(), Absent):
            return forward(input)
        about = _Weight(get_gradient_edge(weight), weight.dtype, is_transposed)
        return _Linear.apply(input, values.t() if is_transposed else values, module.bias, self, about)

    def note(self, product: Product) -> None:
        if self._products is None:
            raise ZerofitError('Under the schedule "zero_bubble", loss_fn cannot take gradients itself. Use "1f1b".')
        self._products.append(product)


class _Linear(torch.autograd.Function):
    """It saves the weight and not autocast's copy, which stage 3 could not release."""

    @staticmethod
    def forward(
        context: Any, input: Tensor, values: Tensor, bias: Tensor | None, owner: WeightGradients, weight: _Weight
    ) -> Tensor:
        context.owner, context.weight = owner, weight
        context.save_for_backward(input, values)
        return F.linear(input, values, bias).detach()  # a view could not be changed in place

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Any, ...]:
        input, values = context.saved_tensors
        context.owner.note(Product(context.weight, input.detach(), gradient))
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if context.needs_input_grad[2] else None
        return gradient @ values.to(gradient.dtype).conj(), None, of_bias, None, None
