"""What zerofit attaches to the user's modules. A copy or a pickle of the model gets none of it."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zerofit import torch_internals


def do_nothing(*_: Any) -> None:
    """Models that users have pickled refer to this by its module and name, so it cannot move."""


class Handle(Protocol):
    def remove(self) -> None: ...


def takes_hooks(module: nn.Module) -> bool:
    return not torch_internals.is_scripted(module)


def parameter_names(module: nn.Module) -> list[str]:
    """Those of its class's `forward`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


class ModuleHook:
    """Calls `action(module, *rest)`. torch.compile steps out of its graph for a boundary, and skips the others."""

    def __init__(self, action: Callable[..., Any], *, boundary: bool) -> None:
        self._action = action
        self._when_compiling = torch.compiler.disable(action) if boundary else do_nothing

    def __call__(self, module: nn.Module, *rest: Any) -> Any:
        action = self._when_compiling if torch.compiler.is_compiling() else self._action
        return action(module, *rest)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (do_nothing,)


class Suspendable:
    """Forward pre-hooks that can be taken off for a while. Each is put back as its module's first."""

    def __init__(self) -> None:
        self._entries: list[tuple[Any, int, Any]] = []
        self._suspensions = 0

    def add(self, handle: RemovableHandle) -> None:
        table: Any = handle.hooks_dict_ref()
        self._entries.append((table, handle.id, table[handle.id]))

    def suspend(self) -> None:
        self._suspensions += 1
        if self._suspensions == 1:
            for table, key, _ in self._entries:
                table.pop(key, None)

    def resume(self) -> None:
        self._suspensions -= 1
        if not self._suspensions:
            for table, key, hook in self._entries:
                table[key] = hook
                table.move_to_end(key, last=False)

    def forget(self) -> None:
        self._entries.clear()


class WrappedMethod:
    """Stands in for a method of one module, as `decorator(method)`."""

    def __init__(self, module: nn.Module, name: str, decorator: Callable[[Any], Callable[..., Any]]) -> None:
        self._module, self._name, self._decorator = module, name, decorator
        self._method: Any = None
        self._wrap()

    def _wrap(self) -> None:
        self._own = vars(self._module).get(self._name)
        if (method := getattr(self._module, self._name)) != self._method:
            self._method, self._decorated = method, self._decorator(method)
            functools.update_wrapper(self, method, updated=())
        setattr(self._module, self._name, self)

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Around code that replaces the method. It then wraps the new one."""
        self.remove()
        try:
            yield
        finally:
            self._wrap()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._decorated(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self._module), self._name), self._module)

    @contextmanager
    def as_function(self) -> Iterator[None]:
        """torch.compile tells apart modules whose `forward` are different objects, unless those are functions."""
        attributes = vars(self._module)
        before, attributes[self._name] = attributes[self._name], lambda *args, **kwargs: self(*args, **kwargs)
        try:
            yield
        finally:
            attributes[self._name] = before

    def remove(self) -> None:
        if self._own is None:
            vars(self._module).pop(self._name, None)
        else:
            setattr(self._module, self._name, self._own)


def tensors_in(value: Any, depth: int = 3) -> Iterator[Tensor]:
    """The tensors near the top of whatever a block returned. Missing one costs only a prefetch."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module):
        if not isinstance(value, dict | list | tuple):
            value = getattr(value, "__dict__", {})
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)
