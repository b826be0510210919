"""Frozen quantised weights, whichever library made them. Their parts lie in flats like any other frozen weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.low_precision import bitsandbytes, trainable, wrappers


def _is_known_wrapper(weight: Tensor) -> bool:
    """Another may keep more than its parts, or parts that differ by rank, as a DTensor does."""
    is_torchaos = any(cls.__module__.startswith("torchao.") for cls in type(weight).__mro__)
    return wrappers.is_wrapper(weight) and (is_torchaos or wrappers.follows_fsdp2(weight))


def parts_of(weight: Tensor) -> dict[str, Tensor]:
    """Each under the suffix for its name. There are none unless the weight is packed, and can be sharded."""
    if type(weight) is nn.Parameter or weight.requires_grad:
        return {}
    parts = torch_internals.plain_parts(weight) if _is_known_wrapper(weight) else bitsandbytes.parts_of(weight)
    # A kernel may count on other strides, which a flat would not keep.
    return parts if all(part.is_contiguous() for part in parts.values()) else {}


def parts_or_itself(weight: Tensor) -> list[Tensor]:
    """The tensors that have its values: its parts if it is packed, with the codes first, and else itself."""
    return list(parts_of(weight).values()) or [weight]


def is_still_to_quantise(weight: Tensor) -> bool:
    """Whether it is of a quantised class, but has no codes yet."""
    if type(weight) is nn.Parameter or weight.requires_grad:
        return False
    is_blank = _is_known_wrapper(weight) and weight.is_meta and trainable.values_in(weight) is None
    return is_blank or bitsandbytes.is_still_to_quantise(weight)


def quantise_like(weight: Any, values: Tensor) -> Tensor:
    """With the settings of a weight that is still to quantise."""
    if not wrappers.is_wrapper(weight):
        return bitsandbytes.quantise_like(weight, values)
    kind, made = type(weight), None
    if kind.__name__ == "NF4Tensor":
        made = kind.from_tensor(values, weight.block_size, weight.scaler_block_size)
    elif kind.__name__ == "Int8Tensor":
        from torchao.quantization import PerGroup, PerRow, PerTensor

        block, shape = list(weight.block_size), list(weight.shape)
        granularity = PerTensor() if block == shape else PerRow() if block[-1] == shape[-1] else PerGroup(block[-1])
        made = kind.from_hp(values, granularity, act_quant_kwargs=weight.act_quant_kwargs)
    if not isinstance(made, Tensor):
        raise ZerofitError(
            f"A {kind.__name__} on the meta device does not say how it was quantised. Leave the model unquantised, and "
            "set its config's quantization_config to a TorchAoConfig."
        )
    return made


def freeze(weight: Tensor) -> None:
    """If it is a wrapper that has only quantised values. transformers makes one that it has read trainable."""
    if _is_known_wrapper(weight) and trainable.values_in(weight) is None:
        weight.requires_grad_(False)


def _own(part: Tensor) -> Tensor:
    """Nothing else refers to it, so its memory is freed when it is pointed at a flat. A guarded part is so already."""
    return part.data if type(part) in (Tensor, nn.Parameter) else part


def _own_parts(wrapper: Tensor) -> None:
    for name, inner in wrappers.take_apart(wrapper)[1].items():
        if wrappers.is_wrapper(inner):
            _own_parts(inner)
        elif isinstance(inner, Tensor):
            setattr(wrapper, name, _own(inner))


def prepare(layer: nn.Module, weight: Tensor) -> None:
    """Before `parts_of` counts. The layer computes what it did."""
    if not weight.requires_grad and _is_known_wrapper(weight):
        _own_parts(weight)
    else:
        bitsandbytes.prepare(layer, weight, _own)


def follow_parts(weight: Tensor, device: torch.device) -> None:
    """Moves the rest of the weight to the device that its parts have gone to."""
    bitsandbytes.move_tables(weight, device)
    if wrappers.is_wrapper(weight) and weight.device != device:
        weight.data = torch_internals.tensor_without_memory(type(weight), weight, device)


def deep_copy(weight: Tensor, memo: dict[int, Any]) -> Tensor:
    """Of one that wears a guard whose reader gives values. The copy has the weight's own class."""
    if wrappers.is_wrapper(weight):
        parts = (copy.deepcopy(part, memo) for part in parts_of(weight).values())
        made: Tensor = memo.setdefault(id(weight), nn.Parameter(wrappers.with_parts(weight, parts), False))
        return made
    made = memo[id(weight)] = weight.data.clone().as_subclass(wrappers.class_of(weight))
    own = {name: value for name, value in vars(weight).items() if not name.startswith("ds_")}  # it is not sharded
    vars(made).update(copy.deepcopy(own, memo))
    return made


def shape_of(weight: Any) -> torch.Size:
    """That of the values which it stands for."""
    shape: torch.Size = weight.quant_state.shape if bitsandbytes.is_4bit(weight) else weight.shape
    return shape


def dequantise(weight: Tensor, parts: Iterable[Tensor]) -> Tensor:
    """In fp32, from the values of its parts."""
    if not wrappers.is_wrapper(weight):
        return bitsandbytes.dequantise(weight, *parts)
    full: Any = wrappers.with_parts(weight, iter(parts))
    values: Tensor = full.get_original_weight() if hasattr(full, "get_original_weight") else full.dequantize()  # NF4's
    return values.float()
