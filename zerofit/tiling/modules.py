"""Finds a model's MLPs, experts and norms, and has them run on tiles."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import RankError, ZerofitError
from zerofit.tiling import sizes
from zerofit.tiling.functions import tiled
from zerofit.tiling.tiles import in_tile
from zerofit.zero.hooks import takes_hooks

Forward = Callable[..., Any]

_MLP = re.compile(r"(MLP|Mlp|FeedForward|FFN|Experts|Dense(Gated)?ActDense)$")
# A router may weigh tokens against each other, and its logits are collected for a loss.
_SEES_OTHER_TOKENS = re.compile(r"Conv[123]d|BatchNorm|Attention|Rout|Gating|Gate$|TopK")
_PROBED_TOKENS = 8


def _is_mlp(module: nn.Module) -> bool:
    inner = [type(each).__name__ for each in module.modules() if each is not module]
    is_named = _MLP.search(type(module).__name__) and takes_hooks(module) and any(True for _ in module.parameters())
    return bool(is_named) and not any(_MLP.search(name) or _SEES_OTHER_TOKENS.search(name) for name in inner)


def _lists_in(model: nn.Module) -> set[str]:
    return {name for name, module in model.named_modules() if isinstance(module, nn.ModuleList | nn.Sequential)}


def mlps_of(model: nn.Module) -> dict[str, nn.Module]:
    """Those in lists of layers, and so no projector or pooler. Of a mixture they are the experts."""
    prefixes = tuple(f"{name}.".lstrip(".") for name in _lists_in(model))
    modules = dict(model.named_modules())
    # An adapter around experts changes their weights for the length of its own call.
    names = (re.sub(r"(\.base_layer)+$", "", name) for name, module in modules.items() if _is_mlp(module))
    return {name: modules[name] for name in names if name.startswith(prefixes)}


def norms_beside(model: nn.Module, mlps: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """An RMS norm that is written in Python keeps several fp32 copies of its input. A fused one keeps none."""
    lists = _lists_in(model)
    blocks = {path for name in mlps for path in _ancestors(name) if path.rpartition(".")[0] in lists}
    owners = blocks | {block.rpartition(".")[0].rpartition(".")[0] for block in blocks}  # also the norm after them
    return {
        name: module
        for name, module in model.named_modules()
        if name.rpartition(".")[0] in owners
        and type(module).__name__.endswith("RMSNorm")
        and not module.forward.__module__.startswith(("torch.", "liger_kernel."))
    }


def _ancestors(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


class TiledModule:
    """Stands in for a module's `forward`. A name can mislead, so the first call tries whether tiles give the same."""

    def __init__(self, name: str, module: nn.Module, size: int | None, forward: Forward) -> None:
        self._name, self._module, self._size = name, module, size
        self._forward = self._on_tile = forward
        self._is_tried = False

    def compile(self, compiler: Callable[[Forward], Forward]) -> None:
        self._on_tile = compiler(self._forward)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = next(iter(args or kwargs.values()), None)
        if not isinstance(hidden, Tensor) or hidden.dim() < 2 or not hidden.is_floating_point():
            return self._forward(*args, **kwargs)
        tokens = hidden.numel() // hidden.shape[-1]
        if self._is_tried and tokens <= (self._size or sizes.of_mlp(hidden.shape[-1])):
            return self._forward(*args, **kwargs)
        return self._on_tiles(args, kwargs)

    @torch.compiler.disable
    def _on_tiles(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = [*args, *kwargs.values()]
        places = [at for at, value in enumerate(values) if isinstance(value, Tensor)]
        hidden, *others = tensors = [values[at] for at in places]
        if any(other.shape[: hidden.dim() - 1] != hidden.shape[:-1] for other in others):
            raise self._refusal("one of its arguments has no row for each token")
        call = functools.partial(_call, [None if at in places else each for at, each in enumerate(values)], places)
        tokens = hidden.shape[:-1].numel()
        if not self._is_tried and tokens >= _PROBED_TOKENS:
            self._try(functools.partial(call, self._forward, [*kwargs]), tensors)
        size = self._size or sizes.of_mlp(hidden.shape[-1], self._sparsity(others))
        if tokens <= size or not self._is_tried:
            return self._forward(*args, **kwargs)
        return tiled(functools.partial(call, self._on_tile, [*kwargs]), *tensors, tile_size=size)

    def _sparsity(self, others: list[Tensor]) -> float:
        chosen = [other.shape[-1] for other in others if not other.is_floating_point()]
        return getattr(self._module, "num_experts", chosen[0]) / chosen[0] if chosen else 1

    def _try(self, function: Forward, tensors: list[Tensor]) -> None:
        last = tensors[0].dim() - 2
        few = [each.flatten(0, last)[:_PROBED_TOKENS][(None,) * last] for each in tensors]
        buffers = [each for each in self._module.buffers() if not each.is_inference()]
        versions = list(map(torch_internals.version_of, buffers))
        with ExitStack() as exits, torch.no_grad(), in_tile():
            exits.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)  # a copy that is made here would have no gradient
            for module in self._module.modules():
                exits.callback(setattr, module, "training", module.training)
                module.training = False
            try:
                whole = function(*(each.clone() for each in few))
                in_parts = tiled(function, *(each.clone() for each in few), tile_size=3)
            except RankError:
                raise
            except (RuntimeError, ValueError, IndexError) as error:
                raise self._refusal(f"it fails on a part of the tokens: {error}") from error
        if versions != list(map(torch_internals.version_of, buffers)):
            raise self._refusal("it writes to a buffer, which each tile would do again")
        if torch_internals.is_plain(whole) and _differ(whole, in_parts):
            raise self._refusal("its result for a token depends on the other tokens")
        self._is_tried = True

    def _refusal(self, why: str) -> ZerofitError:
        return ZerofitError(
            f"tiling.mlp cannot serve {self._name} ({type(self._module).__name__}), because {why.rstrip('.')}. "
            "Set it to false."
        )


def _call(values: list[Any], places: list[int], forward: Forward, keywords: list[str], *tensors: Tensor) -> Any:
    filled = dict(enumerate(values)) | dict(zip(places, tensors, strict=True))
    positional, given = len(values) - len(keywords), list(filled.values())
    return forward(*given[:positional], **dict(zip(keywords, given[positional:], strict=True)))


def _differ(whole: Tensor, in_parts: Tensor) -> bool:
    """By more than rounding, which may be that of bf16 under autocast, of TF32, or of quantised activations."""
    return whole.shape != in_parts.shape or bool((whole - in_parts).float().norm() > 0.05 * whole.float().norm())
