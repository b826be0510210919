"""Shows how far `fit` is: a bar on a terminal, and plain lines anywhere else."""

import time
from collections import deque
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from zerofit.training.run import Run

_WINDOW = 20
_LINES, _MOST_QUIET_SECONDS = 10, 60


class ProgressDisplay:
    def __init__(self, run: Run, *, shown: bool) -> None:
        self._run, self._first_step = run, run.step
        self._console = Console(quiet=not shown or run.engine.rank > 0, markup=False, highlight=False, soft_wrap=True)
        self._is_live = self._console.is_terminal and not self._console.quiet
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(*columns, console=self._console)
        self._task = self._bar.add_task("", total=run.total_steps, completed=run.step)
        self._last_line = time.perf_counter()
        self._times = deque([self._last_line], _WINDOW + 1)
        self._losses: deque[float] = deque(maxlen=_WINDOW)

    def __enter__(self) -> "ProgressDisplay":
        if self._is_live:
            self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self._is_live:
            self._bar.stop()

    def _describe(self) -> str:
        run, seconds = self._run, (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        loss, rate = sum(self._losses) / len(self._losses), run.engine.train_batch_size() / seconds
        text = f"loss {loss:.4f}, {rate:,.1f} samples/s"
        if run.total_steps is None:
            return text
        return f"{text}, {timedelta(seconds=round((run.total_steps - run.step) * seconds))} left"

    def show_step(self) -> None:
        run, now = self._run, time.perf_counter()
        self._times.append(now)
        self._losses.append(run.loss or 0.0)
        is_due = run.step in (self._first_step + 1, run.total_steps) or now - self._last_line > _MOST_QUIET_SECONDS
        if self._is_live:
            self._bar.update(self._task, completed=run.step, description=self._describe())
        elif is_due or (run.total_steps and not run.step % max(run.total_steps // _LINES, 1)):
            self._last_line = now
            self._console.print(f"step {run.step}/{run.total_steps or '?'}: {self._describe()}")

    def show_evaluation(self, metrics: dict[str, float]) -> None:
        listed = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        self._console.print(f"step {self._run.step}, evaluation: {listed}")
