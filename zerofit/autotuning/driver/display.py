"""The table of trials: redrawn as they run on a terminal, and a line for each anywhere else."""

from collections.abc import Sequence
from types import TracebackType

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.trial import Trial
from zerofit.errors import size_text

_STYLES = {"ok": "green", "out of memory": "yellow", "error": "red", "time-out": "red"}


def seconds_text(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def _row(number: int, candidate: Candidate | None, seconds: float | None, peak: int | None) -> list[str]:
    name = str(candidate or "the starting config")
    return [str(number), name, seconds_text(seconds) if seconds else "", "", size_text(peak) if peak else "", "", ""]


def row_of(number: int, trial: Trial) -> list[str]:
    """The number, the config, the step and the peak, each as predicted and as measured, and the outcome."""
    row = _row(number, trial.candidate, trial.predicted_seconds, trial.predicted_peak)
    row[3] = seconds_text(trial.step_seconds) if trial.findings.timing else ""
    row[5] = ("" if trial.findings.timing else "over ") + size_text(trial.peak) if trial.peak else ""
    row[6] = trial.result + " (profile)" * (trial.is_profile and trial.result == "ok")
    return row


class Display:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        # Without a thread of its own, since the launcher forks.
        self._live = Live(console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        self._trials: Sequence[Trial] = ()
        self._running: list[str] | None = None

    def __enter__(self) -> "Display":
        if self._console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._running = None
        self._draw()
        self._live.stop()

    def say(self, text: str) -> None:
        self._console.print(Text(text), soft_wrap=True)

    def begin(
        self, trials: Sequence[Trial], candidate: Candidate | None, seconds: float | None, peak: int | None
    ) -> None:
        self._trials, self._running = trials, _row(len(trials) + 1, candidate, seconds, peak)
        self.progress("starting")

    def progress(self, state: str) -> None:
        if self._running:
            self._running[-1] = state
        self._draw()

    def end(self, trials: Sequence[Trial]) -> None:
        self._trials, self._running, trial = trials, None, trials[-1]
        self._draw()
        number, name, seconds, measured_seconds, peak, measured_peak, result = row_of(len(trials), trial)
        if not self._console.is_terminal:
            pairs = ((measured_seconds, seconds), (measured_peak, peak))
            figures = "".join(f", {real}" + f" (predicted {guess})" * bool(guess) for real, guess in pairs if real)
            self.say(f"Trial {number}, {name}: {result}{figures}")
        if len(trials) > 1 and trial.failed:
            self.say(f"Trial {number}: {trial.cause}")

    def _draw(self) -> None:
        if not self._console.is_terminal or not (self._trials or self._running):
            return
        table = Table("", "config", "step\n(predicted)", "peak\n(predicted)", "outcome", box=box.SIMPLE_HEAD)
        rows = [(row_of(number, trial), _STYLES[trial.result]) for number, trial in enumerate(self._trials, 1)]
        for (number, name, *figures, result), style in rows + ([(self._running, "dim")] if self._running else []):
            pairs = zip(figures[1::2], figures[::2], strict=True)
            cells = (Text.assemble(real, (f"\n({guess})" * bool(guess), "dim")) for real, guess in pairs)
            table.add_row(number, name, *cells, Text(result, style))
        self._live.update(table, refresh=True)
