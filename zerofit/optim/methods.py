"""An optimizer's methods beside `step` that go through its parameters, as a schedule-free one's `eval()` does."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from zerofit.optim.stepper import Stepper

Lend = Callable[[str], AbstractContextManager[None]]
"""For a call of that name: inside, the optimizer's groups hold what they do in a step."""


class _Watched(list[Tensor]):
    """Stands in a group's "params", and gives way to the real ones when they are first asked for."""

    def __init__(self, group: dict[str, Any], on_use: Callable[[], None]) -> None:
        super().__init__(group["params"])
        self._group, self._on_use = group, on_use

    def __iter__(self) -> Iterator[Tensor]:
        self._on_use()
        return iter(self._group["params"])

    def __getitem__(self, index: Any) -> Any:
        self._on_use()
        return self._group["params"][index]


class Methods:
    """Wraps each method that the optimizer's class adds to torch's. One that goes through the parameters needs the
    full tensors and their state in one place, and so all ranks. Any other stays a local call."""

    def __init__(self, stepper: Stepper, lend: Lend) -> None:
        self._stepper, self._lend, self._is_running = stepper, lend, False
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
        watched = [(group, group["params"]) for group in self._optimizer.param_groups]

        def stop_watching() -> None:
            for group, parameters in watched:
                if isinstance(group["params"], _Watched):
                    group["params"] = parameters
            watched.clear()

        def on_use() -> None:
            if watched:
                stop_watching()
                exits.enter_context(self._lend(f"optimizer.{name}()"))

        # Closed as if nothing had been raised, since the other ranks count on this one to give the weights back.
        with closing(ExitStack()) as exits:
            exits.callback(setattr, self, "_is_running", False)
            exits.callback(stop_watching)
            self._is_running = True
            for group, _ in watched:
                group["params"] = _Watched(group, on_use)
            return method(*args, **kwargs)

    def close(self) -> None:
        while self._names:
            vars(self._optimizer).pop(self._names.pop(), None)
