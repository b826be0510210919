"""Objects in an optimizer's state, such as GaLore's projectors, saved as a class's name and their attributes.

Loading one imports nothing, and calls nothing of the class but a tensor subclass's `__tensor_unflatten__`. And a
checkpoint cannot choose just any class: only one from the optimizer's own package, or one that the script has passed
to `torch.serialization.add_safe_globals`.
"""

import functools
import inspect
import sys
from typing import Any

import torch

from zerofit.errors import CheckpointError
from zerofit.low_precision.wrappers import Outline

ADVICE = " If its attributes are all that it holds, pass its class to torch.serialization.add_safe_globals()."


def _package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _is_allowed(cls: Any, owner: type) -> bool:
    if not isinstance(cls, type) or cls.__new__ is not object.__new__ or hasattr(cls, "__del__"):
        return False
    has_slots = any(vars(base).get("__slots__") for base in cls.__mro__)
    return not has_slots and _is_trusted(cls, owner)


def _is_trusted(cls: type, owner: type) -> bool:
    packages = {_package_of(base) for base in owner.__mro__} - {"torch", "builtins", "abc", "typing"}
    return _package_of(cls) in packages or cls in torch.serialization.get_safe_globals()


def is_wrapper_of(cls: Any, owner: type) -> bool:
    """Whether it is a tensor subclass that this optimizer's state may have, as torchao's 8-bit one."""
    is_wrapper = isinstance(cls, type) and issubclass(cls, torch.Tensor) and hasattr(cls, "__tensor_unflatten__")
    return is_wrapper and _is_trusted(cls, owner)


def _find(module: str, name: str) -> Any:
    """Statically, since a lazy module imports what it is asked for."""
    return functools.reduce(
        lambda parent, part: inspect.getattr_static(parent, part, None), name.split("."), sys.modules.get(module)
    )


def can_be_kept(value: Any, owner: type) -> bool:
    cls = type(value)
    return _is_allowed(cls, owner) and _find(cls.__module__, cls.__qualname__) is cls


def make(module: str, name: str, attributes: dict[str, Any], *, owner: type) -> Any:
    if not _is_allowed(cls := _find(module, name), owner):
        raise _untrusted(module, name, owner)
    made = object.__new__(cls)
    vars(made).update(attributes)
    return made


def make_wrapper(module: str, name: str, parts: dict[str, Any], *outline: Any, owner: type) -> Any:
    """None while a checkpoint is only being checked, and the parts are not read."""
    if not is_wrapper_of(cls := _find(module, name), owner):
        raise _untrusted(module, name, owner)
    are_read = all(isinstance(part, torch.Tensor) for part in parts.values())
    return Outline(cls, *outline).around(parts) if are_read else None


def _untrusted(module: str, name: str, owner: type) -> CheckpointError:
    return CheckpointError(
        f"Its optimizer state has a {module}.{name}. Import that class, and if it is not from the package of "
        f"{owner.__name__} and you trust the checkpoint, pass it to torch.serialization.add_safe_globals()."
    )
