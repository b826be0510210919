"""What lets a block with split layers be compiled as one graph."""

import inspect
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.parallel import randomness
from zerofit.zero.hooks import WrappedMethod

_ABOUT_RANDOMNESS = re.compile(r"dropout|drop_(path|prob|rate)|^rand|bernoulli")
_log = logging.getLogger("zerofit")


@dataclass(eq=False)
class Place:
    """What the wrappers know of one module. Were it looked up by the module, equal blocks could not share a graph."""

    is_in_block: bool
    """Under sequence parallelism."""
    gets_chunks: bool
    reseeds: bool = True
    """Whether it switches between this rank's own random numbers and the group's."""
    views: tuple[Tensor, Tensor | None] | None = None
    """While a compiled block runs: a split Linear's weight and bias, without their guard."""


def _may_draw(module: nn.Module) -> bool:
    """Judged by the names in its methods. One that stands for a rate of 0, or for a child, does not count."""
    if type(module).__module__ == nn.Dropout.__module__:
        return bool(module.p)
    classes = (cls for cls in type(module).__mro__ if cls is not nn.Module)
    methods = (inspect.unwrap(each) for cls in classes for name, each in vars(cls).items() if name != "__init__")
    names = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    values = (getattr(module, name, name) for name in names if _ABOUT_RANDOMNESS.search(name))
    return any(
        not isinstance(value, nn.Module) and not (isinstance(value, int | float) and not value) for value in values
    )


class CompiledBlock:
    """Runs around the graph, and does there what would break it.

    - The graph gets views of the split weights. The parameters keep their guard, so any other use is still refused.
    - A graph draws its random numbers at once, and cannot switch generators. That is left out where it makes no
      difference: in a block without dropout, and under sequence parallelism, where all of a block is the rank's own.
    """

    def __init__(
        self,
        block: nn.Module,
        compiled: Callable[..., Any],
        places: Mapping[nn.Module, Place],
        linears: list[nn.Linear],
        device: torch.device,
    ) -> None:
        self._compiled, self._name, self._device = compiled, type(block).__name__, device
        self._linears = {linear: places[linear] for linear in linears}
        self._inner = [module for module in block.modules() if module is not block and "forward" in vars(module)]
        is_all_own = places[block].is_in_block
        self._should_not_draw = not is_all_own and not any(map(_may_draw, block.modules()))
        for module in block.modules():
            places[module].reseeds = not (is_all_own or self._should_not_draw)
        self._should_not_draw &= bool(linears)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before = randomness.state(self._device) if self._should_not_draw else None
        with ExitStack() as exits:
            for module in self._inner:
                if isinstance(module.forward, WrappedMethod):
                    exits.enter_context(module.forward.as_function())
            for linear, place in self._linears.items():
                exits.callback(setattr, place, "views", place.views)
                with torch_internals.unguarded():
                    weight, bias = linear.weight, linear.bias
                    place.views = weight.view_as(weight), None if bias is None else bias.view_as(bias)
            output = self._compiled(*args, **kwargs)
        if before is not None and not torch.equal(before, randomness.state(self._device)):
            self._should_not_draw = False
            _log.warning(
                "zerofit: the compiled %s draws random numbers, and all ranks of a tensor-parallel group draw the "
                "same, also for their own parts. Give it an nn.Dropout with a rate above 0 before it is compiled.",
                self._name,
            )
        return output
