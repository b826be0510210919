"""The guard that a parameter wears while its values may not be on this rank."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from zerofit import torch_internals
from zerofit.low_precision import packed
from zerofit.low_precision.wrappers import WITHOUT_GUARD, is_wrapper

Reader = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Gets a function that needs the values, with its arguments. It gathers them and calls it, or raises."""

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_NO_VALUES = set(
    """size dim ndimension numel nelement element_size __len__ __hash__ __dir__ get_device is_floating_point
    is_complex is_signed is_inference is_conj is_neg is_pinned is_shared is_same_size requires_grad_ retain_grad
    register_hook register_post_accumulate_grad_hook backward grad _has_compatible_shallow_copy_type _is_view
    new new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like full_like rand_like
    randn_like""".split()
)
_ACCESSORS = ("__get__", "__set__", "__delete__")
_ABOUT_STRIDES = {"stride", "is_contiguous"}
_CONVERSIONS = {"to", "cpu", "cuda", "float", "half", "bfloat16", "double", "type_as"}


def name_of(function: Callable[..., Any]) -> str:
    """A property's getter and setter go by the name of the property."""
    name = getattr(function, "__name__", "")
    if name in _ACCESSORS:
        descriptor = function.__self__  # type: ignore[attr-defined]
        property_name = getattr(descriptor, "__name__", None) or descriptor.fget.__name__
        return f"{property_name}.{name}"
    return name


def _needs_no_values(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if name.endswith(_ACCESSORS) and "." in name:  # an operator's overload has a dot too
        assigns_itself = name == "data.__set__" and args[0] is args[1]  # as a needless model.to(device) does
        return name.partition(".")[0] not in _PROPERTIES_WITH_VALUES or assigns_itself
    return name in _NO_VALUES or (name == "type" and len(args) == 1 and not kwargs)  # as a module's repr asks


def _moves_nowhere(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """For a wrapper, which may dequantise when it is given any type, even its own."""
    wrapper, *rest = args
    only_places = all(isinstance(each, str | int | torch.device | None) for each in (*rest, *kwargs.values()))
    if not (isinstance(wrapper, Tensor) and only_places and name_of(function) in ("to", "cpu", "cuda")):
        return False
    plain = nan_like(wrapper)[(slice(0),) * wrapper.dim()]
    return function(plain, *rest, **kwargs) is plain


def nan_like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """It takes no memory. Code that gets past the guard reads this, and not freed memory."""
    return nan_of(dtype or tensor.dtype, tensor.device).expand(tensor.shape)


def nan_of(dtype: torch.dtype, device: torch.device) -> Tensor:
    """A quantised weight's codes have none, but its scales do."""
    is_inexact = dtype.is_floating_point or dtype.is_complex
    return torch.full((), torch.nan if is_inexact else 0, dtype=dtype, device=device)


class ShardedByEngine:
    """The mark of a parameter that wears the guard of some engine."""

    __slots__ = ()


class Part:
    """The mark of this rank's part of a split weight (parallel/part_guard.py)."""

    __slots__ = ()


def take_part_guard_off(parameter: Tensor) -> None:
    """And any guard that lies over it."""
    while isinstance(parameter, Part):
        parameter.__class__ = type(parameter).__bases__[1]


class PlainCopies:
    """For the mark of tensors whose values can be had, so that they can be copied."""

    __slots__ = ()

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        # torch's own would give the copy this class.
        if packed.parts_of(self):
            return packed.deep_copy(self, memo)
        values = self.data.clone()
        copy = nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values
        return memo.setdefault(id(self), copy)


class ShardedByInit(PlainCopies):
    """The mark of a parameter that is sharded outside any engine (init/zero_init.py)."""

    __slots__ = ()


def _no_reader(*_: Any) -> NoReturn:
    raise AssertionError("a guard gets its reader before the model runs")


class Guard:
    """Swaps a parameter's class for a subclass that answers questions about shape and type, and hands every other
    use to a reader. The parameter keeps its identity, so modules and optimizers do not notice.

    A **stand-in** is what `detach()` gives where gathering is not wanted yet: a guarded tensor that remembers its
    parameter. So a `state_dict()` that is taken only for its names and shapes costs nothing.
    """

    def __init__(self, mark: type, *, hands_over_grad: bool = False, has_true_strides: bool = False) -> None:
        """Without true strides its tensors may be resharded, and answer as they would in their flats."""
        self._mark, self._hands_over_grad, self._has_true_strides = mark, hands_over_grad, has_true_strides
        self._reader: Reader = _no_reader
        self._guarded: dict[type, type] = {}
        self._plain: dict[type, type] = {}
        self._stand_ins: Any = WeakIdKeyDictionary()

    def set_reader(self, reader: Reader) -> None:
        self._reader = reader

    def put_on(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if (cls := type(parameter)) not in self._plain:
                parameter.__class__ = self._guarded.get(cls) or self._subclass(cls)

    def take_off(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if plain := self._plain.get(type(parameter)):
                parameter.__class__ = plain

    def take_over(self, parameter: Tensor) -> None:
        """Put it on in place of an engine's."""
        if isinstance(parameter, ShardedByEngine):
            _, parameter.__class__ = type(parameter).__bases__
        self.put_on([parameter])

    def is_on(self, value: Any) -> bool:
        return type(value) in self._plain

    def stand_in_for(self, tensor: Tensor, shape: tuple[int, ...] | None = None) -> Tensor:
        stand_in = nn.Parameter(nan_of(tensor.dtype, tensor.device).expand(shape or tensor.shape), requires_grad=False)
        self.put_on([stand_in])
        self._stand_ins[stand_in] = self.parameter_behind(tensor)
        return stand_in

    def release_stand_in(self, stand_in: Tensor) -> None:
        del self._stand_ins[stand_in]
        self.take_off([stand_in])

    def is_stand_in(self, value: Any) -> bool:
        return self.is_on(value) and value in self._stand_ins

    def parameter_behind(self, tensor: Tensor) -> Tensor:
        """The tensor itself, unless it is a stand-in."""
        parameter: Tensor = self._stand_ins[tensor] if self.is_stand_in(tensor) else tensor
        return parameter

    def _subclass(self, cls: type) -> type:
        def intercept(_cls: type, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return self._intercept(function, tuple(args), kwargs or {})

        name = f"Sharded{cls.__name__}"
        members: dict[str, Any] = {"__torch_function__": classmethod(intercept), WITHOUT_GUARD: cls}
        if cls not in (Tensor, nn.Parameter):
            # PEFT knows a quantised weight by the name and the module of its class.
            name, members["__module__"] = cls.__name__, cls.__module__
            # `model.to()` must not read it: its own `to` would, and torch makes anew what it takes for a wrapper.
            members.update(to=Tensor.to, __tensor_unflatten__=property())
        guarded = type(name, (self._mark, cls), members)
        self._guarded[cls], self._plain[guarded] = guarded, cls
        return guarded

    def _intercept(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        with torch_internals.unguarded():
            if _needs_no_values(name, args, kwargs) and not (self._hands_over_grad and name.startswith("grad.")):
                return function(*args, **kwargs)
            if name in _ABOUT_STRIDES:
                tensor = args[0] if self._has_true_strides else torch.empty(args[0].shape, device="meta")
                return function(tensor, *args[1:], **kwargs)
            if name in _CONVERSIONS and args and isinstance(args[0], Tensor) and not is_wrapper(args[0]):
                # Tried on the NaN first: one that changes nothing, or only takes this tensor's type, needs no values.
                converted = function(*args, **kwargs)
                if converted is args[0] or not isinstance(args[0], self._mark):
                    return converted
            elif name in _CONVERSIONS and args and _moves_nowhere(function, args, kwargs):
                return args[0]
        return self._reader(function, args, kwargs)
