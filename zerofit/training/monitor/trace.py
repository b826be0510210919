"""A torch.profiler trace of a range of steps, with the engine's phases as `zerofit::forward` and so on."""

from contextlib import ExitStack
from pathlib import Path

from torch.profiler import profile, record_function

from zerofit.engine import Engine


class ProfilerTrace:
    def __init__(self, engine: Engine) -> None:
        section = engine.config.monitor
        assert section.trace_steps
        self._first, self._last = section.trace_steps
        name = f"steps{self._first}-{self._last}.rank{engine.rank}.json"
        self._path = Path(section.trace_path).expanduser().absolute() / name
        self._running: ExitStack | None = None

    def before_step(self, engine: Engine) -> None:
        if not self._first <= engine.global_steps + 1 <= self._last:
            self.close()
        elif not self._running:
            self._running, profiler = ExitStack(), profile(acc_events=True)
            self._running.callback(lambda: profiler.export_chrome_trace(str(self._path)))
            self._running.callback(self._path.parent.mkdir, parents=True, exist_ok=True)
            self._running.enter_context(profiler)
            self._running.callback(engine.watch_phases(lambda phase: record_function(f"zerofit::{phase}")))

    def close(self) -> None:
        running, self._running = self._running, None
        if running:
            running.close()
