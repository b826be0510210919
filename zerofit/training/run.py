"""What callbacks see of a call of `fit`, and the events that they get."""

import itertools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from zerofit.engine import Engine
from zerofit.errors import ZerofitError


@dataclass
class Run:
    engine: Engine
    total_steps: int | None
    """The step at which it ends. None for epochs over a stream, whose length is not known."""
    epoch: int = 0
    evaluations: list[dict[str, float]] = field(default_factory=list)
    """Each has its "step", and its metrics."""
    is_stopping: bool = False

    @property
    def step(self) -> int:
        """The optimizer steps made so far, also before a resume."""
        return self.engine.global_steps

    @property
    def loss(self) -> float | None:
        return self.engine.step_loss

    @property
    def progress(self) -> float:
        """From 0 to 1."""
        if self.total_steps is None:
            raise ZerofitError("A schedule needs the run's length, which a stream does not tell. Pass `steps=` to fit.")
        return self.step / max(self.total_steps, 1)

    def stop(self) -> None:
        """End after this step, on all ranks, even if only one asks."""
        self.is_stopping = True


class Callback:
    """Events come on every rank, in the order of `fit`'s list. One that has `state_dict` and `load_state_dict` is
    checkpointed."""

    def on_start(self, run: Run) -> None:
        """After any resume."""

    def on_batch(self, run: Run, batch: Any) -> Any:
        """Gives the batch to train on. It is this rank's share of a step; a rank with no samples gets no call."""
        return batch

    def on_step(self, run: Run) -> None:
        """After the update, and before that step's evaluation and checkpoint."""

    def around_evaluation(self, run: Run) -> AbstractContextManager[Any]:
        return nullcontext()

    def on_evaluation(self, run: Run, metrics: dict[str, float]) -> None: ...

    def on_end(self, run: Run) -> None: ...


class Method(Callback):
    def conflict_with(self, other: Callback) -> str | None:
        """Why the two cannot be used together, and what to do."""
        return "It would be applied twice. Keep one." if type(other) is type(self) else None


def check_callbacks(callbacks: Sequence[Callback]) -> None:
    if strangers := [callback for callback in callbacks if not isinstance(callback, Callback)]:
        raise ZerofitError(f"{strangers[0]!r} is no callback. Pass an instance of a subclass of Callback.")
    for callback, other in itertools.permutations(callbacks, 2):
        if isinstance(callback, Method) and (reason := callback.conflict_with(other)):
            raise ZerofitError(f"{type(callback).__name__} conflicts with {type(other).__name__}. {reason}")


def check_share(name: str, value: float, *, excluded: float | None = None) -> float:
    if not (isinstance(value, int | float) and 0 <= value <= 1) or value == excluded:
        but = "" if excluded is None else f", but not {excluded}"
        raise ZerofitError(f"`{name}` is {value!r}. Use a number from 0 to 1{but}.")
    return value
