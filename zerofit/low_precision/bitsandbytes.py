"""bitsandbytes' 4-bit and 8-bit weights, and the layers that compute with them."""

import copy
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from zerofit.instances import is_instance

_MODULE = "bitsandbytes.nn.modules"


def is_4bit(weight: Any) -> bool:
    return is_instance(weight, _MODULE, "Params4bit") and weight.quant_state is not None


def is_8bit(weight: Any) -> bool:
    return is_instance(weight, _MODULE, "Int8Params") and weight.dtype is torch.int8


def is_still_to_quantise(weight: Any) -> bool:
    """Its class quantises it when it is moved to a device."""
    if is_instance(weight, _MODULE, "Int8Params"):
        return not weight.has_fp16_weights and (weight.is_meta or not is_8bit(weight))
    return is_instance(weight, _MODULE, "Params4bit") and not is_4bit(weight)


def quantise_like(weight: Any, values: Tensor) -> Tensor:
    """With the settings of a weight that is still to quantise, on the device of the values."""
    if is_instance(weight, _MODULE, "Int8Params"):  # which quantises only what comes from the CPU
        made: Tensor = type(weight)(values.cpu(), requires_grad=False).to(values.device)
        return made
    settings = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    made = type(weight)(values, requires_grad=False, **{name: getattr(weight, name) for name in settings})
    return made.to(values.device)


def quantise_without_values(weight: Any) -> None:
    """On the meta device, where it only gets the shapes of its parts."""
    if is_instance(weight, _MODULE, "Int8Params"):
        weight.data, weight.SCB = weight.data.to(torch.int8), weight.data.new_empty(len(weight), dtype=torch.float32)
    else:
        weight._quantize(weight.device)


def is_linear(layer: object) -> bool:
    return is_instance(layer, _MODULE, "Linear4bit") or is_instance(layer, _MODULE, "Linear8bitLt")


def parts_of(weight: Any) -> dict[str, Tensor]:
    if is_8bit(weight):
        return {} if weight.SCB is None else {"": weight, ".SCB": weight.SCB}
    if not is_4bit(weight):
        return {}
    state = weight.quant_state
    return {"": weight, ".absmax": state.absmax} | ({".nested_absmax": state.state2.absmax} if state.nested else {})


def tables_of(weight: Any) -> list[Tensor]:
    """About 1 KiB, which stays whole because `state_dict()` reads it."""
    if not is_4bit(weight):
        return []
    state = weight.quant_state
    return [state.code, state.offset, state.state2.code] if state.nested else [state.code]


def prepare(layer: Any, weight: Any, own: Callable[[Tensor], Tensor]) -> None:
    """Leaves one object for each part, which `own` gives, and keeps the layer from replacing it."""
    if (is_4bit(weight) or is_8bit(weight)) and getattr(type(weight).to, "__module__", None) == _MODULE:
        weight.__class__ = _staying(weight.__class__)
    if is_4bit(weight):
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            layer.state_dict()  # which brings back the usual layout
        # Else, on some CPUs, the first evaluation gives the weight another layout and other scales.
        layer.support_avx512bf16_for_cpu = False
        state = layer.quant_state = weight.quant_state
        state.absmax = own(state.absmax)
        if state.nested:
            state.state2.absmax = own(state.state2.absmax)
    elif is_8bit(weight):
        state = getattr(layer, "state", None)  # a linear layer moves both there in its first forward
        scales = getattr(state, "SCB", None) if weight.SCB is None else weight.SCB
        if scales is not None:
            weight.CB, weight.SCB = None, own(scales)
            if state is not None:
                state.__class__, state.CB, state.SCB = _following_state(), weight, weight.SCB


@functools.cache
def _staying(cls: Any) -> type:
    """Its own `to` always makes a new parameter, and PEFT puts that in the weight's place in DoRA's forward."""

    def to(weight: Tensor, *args: Any, **kwargs: Any) -> Any:
        nothing = torch.empty(0, dtype=weight.dtype, device=weight.device)
        return weight if nothing.to(*args, **kwargs) is nothing else cls.to(weight, *args, **kwargs)

    return type(cls.__name__, (cls,), {"to": to, "__module__": cls.__module__})


@functools.cache
def _following_state() -> type:
    """An 8-bit layer computes with a second tensor on its weight's memory. In this class it follows the weight."""

    def codes(state: Any) -> Tensor | None:
        weight = vars(state).get("CB")
        return None if weight is None else weight.data

    members = {
        "CB": property(codes, lambda state, weight: vars(state).update(CB=weight)),
        "__reduce__": lambda state: (_new_state, (), vars(state)),
    }
    return type("MatmulLtState", (importlib.import_module("bitsandbytes").MatmulLtState,), members)


def _new_state() -> Any:
    """Models that users have pickled refer to this by its module and name, so it cannot move."""
    return _following_state()()


def move_tables(weight: Any, device: torch.device) -> None:
    if is_4bit(weight):
        state = weight.quant_state
        state.code = state.code.to(device)
        if state.nested:
            state.offset, state.state2.code = state.offset.to(device), state.state2.code.to(device)


def load_offset(layer: Any, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    """A hook for `load_state_dict`, in which a 4-bit layer takes only its codes. With double quantisation the scales
    have an offset, which lies in a packed dict."""
    state = layer.weight.quant_state
    if (stored := state_dict.get(f"{prefix}weight.quant_state.bitsandbytes__{state.quant_type}")) is not None:
        offset = sys.modules["bitsandbytes.utils"].unpack_tensor_to_dict(stored).get("nested_offset")
        if state.nested and offset is not None:
            state.offset.fill_(offset)


def dequantise(weight: Any, codes: Tensor, scales: Tensor, nested_scales: Tensor | None = None) -> Tensor:
    """In fp32, from the values of its parts."""
    functional = sys.modules["bitsandbytes.functional"]
    if is_8bit(weight):
        values: Tensor = functional.int8_vectorwise_dequant(codes, scales)
        return values.float()
    state = copy.copy(weight.quant_state)
    state.absmax = scales
    if state.nested:
        state.state2 = copy.copy(state.state2)
        state.state2.absmax = nested_scales
    values = functional.dequantize_4bit(codes, state)
    return values.float()


class ShardedForward:
    """Until `remove`, a linear layer's `forward` leaves its sharded weights alone."""

    def __init__(self, layer: nn.Module) -> None:
        self._attributes = attributes = vars(layer)
        # A method, since torch.compile would tell equal blocks apart by a hook or a callable object.
        attributes.update(_inner_forward=attributes.get("forward"), forward=MethodType(forward, layer))

    def remove(self) -> None:
        if inner := self._attributes.pop("_inner_forward"):
            self._attributes["forward"] = inner
        else:
            del self._attributes["forward"]


def forward(layer: Any, x: Tensor) -> Tensor:
    """A pickle of the layer finds its class's by this name."""
    dtype = getattr(layer, "compute_dtype", None) or x.dtype
    casts_bias = layer.bias is not None and layer.bias.dtype != dtype
    if casts_bias:  # the layer would cast the parameter itself
        vars(layer)["bias"] = layer.bias.to(dtype)
    try:
        output: Tensor = layer._inner_forward(x) if layer._inner_forward else type(layer).forward(layer, x)
    finally:
        if casts_bias:
            del vars(layer)["bias"]
    if not torch.compiler.is_compiling():
        _release_weight(output.grad_fn, layer.weight)
    return output


def _release_weight(node: Any, weight: Tensor) -> None:
    """The 4-bit product keeps a view of its weight as an attribute, which would keep the whole block gathered."""
    if node is not None and node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    if (
        node is not None
        and node.name() == "MatMul4BitBackward"
        and (view := getattr(node, "tensors", (0, None))[1]) is not None
    ):
        node.tensors = _ViewForBackward(weight, view.shape)


class _ViewForBackward:
    """Stands for the pair that backward unpacks, and makes the view only then."""

    def __init__(self, weight: Tensor, shape: torch.Size) -> None:
        self._weight, self._shape = weight, shape

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((None, self._weight.view(self._shape)))
