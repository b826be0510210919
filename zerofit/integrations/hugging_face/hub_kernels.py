"""transformers gives some layers, such as norms, a kernel from the Hub as their `forward`, or takes it away. It does so
again at each switch between `train()` and `eval()`, on any device, which would remove the engine's wrappers."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from zerofit.zero.hooks import WrappedMethod

CHOOSE_KERNELS = ("train", "set_use_kernels", "reset_kernels")


def _wrapper_of(layer: nn.Module) -> WrappedMethod | None:
    forward = vars(layer).get("forward")
    return forward if isinstance(forward, WrappedMethod) else None


def _beneath_wrappers(layers: list[nn.Module], method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as exits:
            for layer in layers:
                while wrapper := _wrapper_of(layer):
                    exits.enter_context(wrapper.lifted())
            return method(*args, **kwargs)

    return call


def keep_wrappers(root: nn.Module) -> Iterator[WrappedMethod]:
    """Call it once all layers are wrapped."""
    for model in [module for module in root.modules() if hasattr(type(module), "set_use_kernels")]:
        if layers := [
            each for each in model.modules() if hasattr(type(each), "kernel_layer_name") and _wrapper_of(each)
        ]:
            for name in (name for name in CHOOSE_KERNELS if hasattr(type(model), name)):
                yield WrappedMethod(model, name, functools.partial(_beneath_wrappers, layers))
