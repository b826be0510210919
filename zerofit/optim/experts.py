"""Which parameters are a mixture's experts, stacked along their first dimension.

Shape alone cannot tell: a convolution's kernel and a table of positions have three dimensions too.
"""

import re
from collections.abc import Iterator

from torch import Tensor, nn

_NAME = re.compile(r"expert|(^|_)moe($|_)", re.IGNORECASE)
_CLASS = re.compile(r"expert|mixture|moe(layer|block|mlp|ffn)?$", re.IGNORECASE)
_ROUTER = re.compile(r"router|gate|gating", re.IGNORECASE)
_TABLE = re.compile(r"emb|pos(?!t)|token", re.IGNORECASE)
_BIAS = re.compile(r"bias|^b_?(\d|in|out|up|down)", re.IGNORECASE)
_COUNTS = ("num_experts", "n_experts", "num_local_experts", "n_routed_experts")


def _has_router(module: nn.Module, stack: Tensor) -> bool:
    """A matrix with a score for each expert, from inputs of the experts' own width."""
    count, *sides = stack.shape
    own = (p for name, p in module.named_parameters() if name.count(".") <= 1 and _ROUTER.search(name))
    return any(sorted(p.shape) == sorted((count, side)) and side != count for p in own for side in sides)


def _is_stack(parameter: Tensor, path: str, modules: dict[str, nn.Module]) -> bool:
    owner_path, _, name = path.rpartition(".")
    parent_path, _, owner_name = owner_path.rpartition(".")
    owner = modules[owner_path]
    if parameter.dim() != 3 or 1 in parameter.shape[1:] or _TABLE.search(name):
        return False
    if hasattr(owner, "kernel_size") or re.search("conv|kernel", name) or ".parametrizations." in f".{path}":
        return False
    return bool(
        _NAME.search(name)
        or _NAME.search(owner_name)
        or _CLASS.search(type(owner).__name__)
        or any(vars(owner).get(key) == parameter.shape[0] for key in _COUNTS)
        or _has_router(owner, parameter)
        or _has_router(modules[parent_path], parameter)
    )


def expert_stacks(model: nn.Module) -> set[Tensor]:
    """Those of shape (experts, rows, columns)."""
    modules = dict(model.named_modules())
    return {parameter for path, parameter in model.named_parameters() if _is_stack(parameter, path, modules)}


def expert_biases(model: nn.Module, stacks: set[Tensor]) -> Iterator[Tensor]:
    """One vector for each expert, which only looks like a matrix."""
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        counts = {parameter.shape[0] for parameter in own.values() if parameter in stacks}
        for name, parameter in own.items():
            if parameter.dim() == 2 and parameter.shape[0] in counts and _BIAS.search(name):
                yield parameter
