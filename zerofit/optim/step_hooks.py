"""The user's hooks on an optimizer's step. They expect whole parameters, and the step itself runs on fragments."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer

from zerofit import torch_internals
from zerofit.errors import ZerofitError
from zerofit.optim.combined import Combined, parts_of

Hooks = list[tuple[Optimizer, Callable[..., Any]]]


def refuse_direct_step(*_: Any) -> None:
    """zerofit's own hook, which like all others does not run when the engine steps."""
    raise ZerofitError("optimizer.step() was called directly, but the gradients are in the engine. Call engine.step().")


@contextmanager
def without_hooks(optimizer: Optimizer) -> Iterator[None]:
    tables = [*torch_internals.step_hooks(optimizer), *torch_internals.step_hooks(None)]
    contents = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, contents, strict=True):
            table.update(hooks)


class StepHooks:
    """In torch's order: the global ones lie around each optimizer's own."""

    def __init__(self, optimizer: Optimizer) -> None:
        # Each with the owner of a table of hooks, where None is torch itself.
        self._tables = [(part, owner) for part in parts_of(optimizer) for owner in (None, part)]
        if isinstance(optimizer, Combined):
            self._tables.insert(0, (optimizer, optimizer))

    def pre_hooks(self) -> Hooks:
        found = [(part, hook) for part, owner in self._tables for hook in torch_internals.step_hooks(owner)[0].values()]
        return [(part, hook) for part, hook in found if hook is not refuse_direct_step]

    def post_hooks(self) -> Hooks:
        tables = reversed(self._tables)
        return [(part, hook) for part, owner in tables for hook in torch_internals.step_hooks(owner)[1].values()]

    def run_pre_hooks(self) -> None:
        for optimizer, hook in self.pre_hooks():
            arguments = hook(optimizer, (optimizer,), {})
            if arguments is not None and arguments != ((optimizer,), {}):
                raise ZerofitError("A step pre-hook returned arguments for step(), which the engine calls with none.")

    def run_post_hooks(self) -> None:
        for optimizer, hook in self.post_hooks():
            hook(optimizer, (optimizer,), {})
