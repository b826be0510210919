"""Where the time of one step goes. On a GPU the clock is the compute stream's, so only a wait that stalls it counts."""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from zerofit.engine import Engine
from zerofit.phases import Phase

PARTS = ("compute", "communication", "optimizer", "offload", "data")
_PART_OF = {"forward": "compute", "backward": "compute", "update": "optimizer", "checkpoint": None}


class Stopwatch:
    """It runs from being made. The time between the engine's calls goes to "data"."""

    def __init__(self, engine: Engine) -> None:
        self._stream = torch.cuda.current_stream(engine.device) if engine.device.type == "cuda" else None
        self._marks: list[tuple[Any, str | None, Phase | None]] = []
        self._outermost: Phase | None = None
        self.by_phase: dict[str, float] = {}
        """After `stop`, the seconds in each of the engine's calls, with the waits inside it."""
        self._switch_to("data")
        self.remove = engine.watch_phases(self._watch)

    def _switch_to(self, part: str | None) -> None:
        now = self._stream.record_event(torch.cuda.Event(enable_timing=True)) if self._stream else time.perf_counter()
        self._marks.append((now, part, self._outermost))

    @contextmanager
    def _watch(self, phase: Phase) -> Iterator[None]:
        outer, self._outermost = self._outermost, self._outermost or phase
        with self.charging(_PART_OF.get(phase, phase)):
            try:
                yield
            finally:
                self._outermost = outer

    @contextmanager
    def charging(self, part: str | None) -> Iterator[None]:
        """None leaves the time out, with all that happens inside."""
        outer = self._marks[-1][1]
        self._switch_to(outer and part)
        try:
            yield
        finally:
            self._switch_to(outer)

    def stop(self) -> dict[str, float]:
        self.remove()
        self._switch_to(None)
        if self._stream:
            self._marks[-1][0].synchronize()
        seconds = dict.fromkeys(PARTS, 0.0)
        for (start, part, phase), (end, *_) in itertools.pairwise(self._marks):
            if part:
                elapsed = start.elapsed_time(end) / 1000 if self._stream else end - start
                seconds[part] += elapsed
                if phase:
                    self.by_phase[phase] = self.by_phase.get(phase, 0) + elapsed
        return seconds
