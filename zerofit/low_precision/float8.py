"""torchao's float8 training: its layers keep their weights in full precision, and cast them for each product."""

import dataclasses
import inspect
import sys
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.config.precision import Fp8Config
from zerofit.errors import ConfigError
from zerofit.instances import is_instance

_MULTIPLE = 16
"""Of both sides of a matrix, for the GPU's FP8 products."""
_AT_THE_START = ("__init__", "init_weights", "reset_parameters")


def is_linear(layer: object) -> bool:
    return is_instance(layer, "torchao.float8.float8_linear", "Float8Linear")


def is_marker(weight: Tensor) -> bool:
    """The wrapper that asks FSDP2 for an FP8 gather. It computes as the plain tensor does."""
    return is_instance(weight, "torchao.float8.fsdp_utils", "WeightWithDynamicFloat8CastTensor")


def _wire_dtype(layer: Any) -> torch.dtype | None:
    """Only where every use of the weight casts it alike, with one scale, does the cast lose nothing that counts."""
    if not (is_linear(layer) and layer.config.enable_fsdp_float8_all_gather):
        return None
    cast = layer.config.cast_config_weight
    is_alike = cast == layer.config.cast_config_weight_for_grad_input
    return cast.target_dtype if is_alike and not layer.config.round_scales_to_power_of_2 else None


def _may_read_weight(parent: type, child: str) -> bool:
    """Whether one of its methods names both the child and a weight, as a Mamba mixer's and an adapter's do."""
    methods = (each for cls in parent.__mro__ for name, each in vars(cls).items() if not name.endswith(_AT_THE_START))
    codes = (getattr(inspect.unwrap(each), "__code__", None) for each in methods if inspect.isfunction(each))
    return any(code and {child, "weight"} <= set(code.co_names) for code in codes)


def wire_dtypes(model: nn.Module) -> dict[Tensor, torch.dtype]:
    """For the weights that can be gathered in FP8. One that other code computes with as well cannot."""
    found: dict[Tensor, torch.dtype | None] = {}
    read_directly = {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if is_linear(child) and _may_read_weight(type(parent), name)
    }
    for layer in model.modules():
        for name, weight in layer.named_parameters(recurse=False):
            dtype = _wire_dtype(layer) if name == "weight" and layer not in read_directly else None
            found[weight] = dtype if found.get(weight, dtype) == dtype else None
    return {weight: dtype for weight, dtype in found.items() if dtype}


def scales_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """From the largest magnitudes of some weights: what their layers multiply them by, to the bit."""
    scales: Tensor = sys.modules["torchao.float8.float8_utils"].amax_to_scale(largest, dtype)
    return scales


def convert(model: nn.Module, section: Fp8Config, source: str, left_out: set[nn.Module]) -> None:
    """In place, and with the same parameters."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise ConfigError(f"{source}: `fp8` needs torchao. Install it with `pip install torchao`.") from None
    linears = {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear and name}
    for pattern in section.exclude:
        excluded = [module for name, module in model.named_modules() if fnmatchcase(name, pattern)]
        if not excluded:
            raise ConfigError(
                f'{source}: fp8.exclude: "{pattern}" matches no module. A pattern must match a whole name, such as '
                f'"{next(reversed(linears), "")}"; * stands for any text.'
            )
        left_out = left_out | {inner for module in excluded for inner in module.modules()}
    chosen = {name: layer for name, layer in linears.items() if layer not in left_out and _can_convert(layer)}
    if not chosen and not any(map(is_linear, model.modules())):
        raise ConfigError(
            f"{source}: `fp8` finds nothing to convert. It needs plain nn.Linear layers, other than the head, whose "
            f"two sizes are multiples of {_MULTIPLE}. Turn it off for this model."
        )
    # The number of tokens is a side of one product in backward, and is whatever a batch has.
    recipe = Float8LinearConfig.from_recipe_name(section.recipe)
    recipe = dataclasses.replace(recipe, emulate=section.emulate, pad_inner_dim=True)
    to_convert = set(chosen.values())
    convert_to_float8_training(model, module_filter_fn=lambda layer, _: layer in to_convert, config=recipe)
    for name, old in chosen.items():
        layer: Any = model.get_submodule(name)
        vars(layer).update({key: value for key, value in vars(old).items() if key != "_parameters"})
        # Only now, since with this flag torchao would have made new parameters.
        layer.config = dataclasses.replace(recipe, enable_fsdp_float8_all_gather=section.recipe == "tensorwise")


def _can_convert(layer: nn.Linear) -> bool:
    is_plain = isinstance(layer.weight, nn.Parameter) and not hasattr(layer.weight, "__tensor_flatten__")
    return is_plain and "forward" not in vars(layer) and not any(side % _MULTIPLE for side in layer.weight.shape)
