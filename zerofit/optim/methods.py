"""An optimizer's methods beside `step` that go through its parameters, as a schedule-free one's `eval()` does."""

import functools
import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zerofit.optim.stepper import Stepper

Lend = Callable[[str], AbstractContextManager[None]]
"""For a call of that name: inside, what the optimizer does to its parameters and their state counts on all ranks."""


class _WatchedList(list[Tensor]):
    def __init__(self, parameters: list[Tensor], on_use: Callable[[], None]) -> None:
        super().__init__(parameters)
        self._on_use = on_use

    def __iter__(self) -> Iterator[Tensor]:
        self._on_use()
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self._on_use()
        return super().__getitem__(index)


class _WatchedState(MutableMapping[Any, Any]):
    def __init__(self, state: Any, on_use: Callable[[], None]) -> None:
        self._state, self._on_use = state, on_use

    def __iter__(self) -> Iterator[Any]:
        self._on_use()
        return iter(self._state)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Tensor):
            self._on_use()
        return self._state[key]

    def __contains__(self, key: object) -> bool:
        return key in self._state

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self._state else default  # the state would make up an entry

    def __setitem__(self, key: Any, value: Any) -> None:
        self._state[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._state[key]

    def __len__(self) -> int:
        return len(self._state)


class Methods:
    """Wraps each method that the optimizer's class adds to torch's. One that goes through the parameters needs the
    full tensors and their state in one place, and so all ranks. Any other stays a local call."""

    def __init__(self, stepper: Stepper, lend: Lend) -> None:
        self._stepper, self._lend, self._is_running, self._has_lent = stepper, lend, False, False
        self._optimizer = optimizer = stepper.optimizer
        self._names = [
            name
            for name in set(dir(type(optimizer))) - set(dir(Optimizer)) - set(vars(optimizer))
            if inspect.isfunction(inspect.getattr_static(optimizer, name)) and not name.startswith("__")
        ]
        for name in self._names:
            method = getattr(optimizer, name)
            setattr(optimizer, name, functools.wraps(method)(functools.partial(self._call, name, method)))

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._is_running or self._stepper.is_stepping:
            return method(*args, **kwargs)
        with self._watching(name):
            result = method(*args, **kwargs)
        return self._entered(name, result) if isinstance(result, AbstractContextManager) else result

    @contextmanager
    def _entered(self, name: str, context: AbstractContextManager[Any]) -> Iterator[Any]:
        """A method that gives a context does its work at both ends of that."""

        def leave(*error: Any) -> Any:
            with self._watching(name) as on_use:
                if has_lent:  # it may have kept its own list of the parameters
                    on_use()
                return context.__exit__(*error)

        with self._watching(name):
            value = context.__enter__()
        has_lent = self._has_lent
        with ExitStack() as exits:
            exits.push(leave)
            yield value

    @contextmanager
    def _watching(self, name: str) -> Iterator[Callable[[], None]]:
        optimizer, state = self._optimizer, self._optimizer.state
        groups = [(group, group["params"]) for group in optimizer.param_groups]

        def stop_watching() -> None:
            for group, parameters in groups:
                if isinstance(group["params"], _WatchedList):
                    group["params"] = parameters
            if isinstance(optimizer.state, _WatchedState):
                optimizer.state = state

        def on_use() -> None:
            if self._is_running and not self._has_lent:
                self._has_lent = True
                stop_watching()
                exits.enter_context(self._lend(f"optimizer.{name}()"))

        # Closed as if nothing had been raised, since the other ranks count on this one to give the weights back.
        with closing(ExitStack()) as exits:
            exits.callback(setattr, self, "_is_running", False)
            exits.callback(stop_watching)
            self._is_running, self._has_lent = True, False
            for group, parameters in groups:
                group["params"] = _WatchedList(parameters, on_use)
            optimizer.state = _WatchedState(state, on_use)  # type: ignore[assignment]
            yield on_use

    def close(self) -> None:
        while self._names:
            vars(self._optimizer).pop(self._names.pop(), None)
