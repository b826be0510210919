"""The user's post-accumulate-grad hooks. In backward a rank has only its own gradient, so they run in the step."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle


class AccumulateHooks:
    def __init__(self, own_handles: dict[Tensor, RemovableHandle]) -> None:
        """The reducer's handles lead to each parameter's table of hooks."""
        self._tables = [(parameter, handle.hooks_dict_ref(), handle.id) for parameter, handle in own_handles.items()]

    def _users(self) -> list[tuple[Tensor, dict[int, Callable[[Tensor], None]], dict[int, Callable[[Tensor], None]]]]:
        """For each parameter that has some: its table, and the user's entries in it."""
        return [
            (parameter, table, {key: hook for key, hook in table.items() if key != own})
            for parameter, table, own in self._tables
            if table and len(table) > 1
        ]

    def exist(self) -> bool:
        return bool(self._users())

    @contextmanager
    def held_back(self) -> Iterator[None]:
        users = self._users()
        for _, table, hooks in users:
            for key in hooks:
                del table[key]
        try:
            yield
        finally:
            for _, table, hooks in users:
                table.update(hooks)

    @torch.no_grad()
    def run(self, with_gradient: Container[Tensor]) -> None:
        for parameter, _, hooks in reversed(self._users()):  # about the order of a backward pass
            for hook in hooks.values() if parameter in with_gradient else ():
                hook(parameter)
