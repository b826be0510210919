"""`engine.tput_timer`."""

import time
from collections.abc import Callable


class ThroughputTimer:
    """From the first forward pass of each optimizer step to its end, after the warm-up's steps."""

    def __init__(self, batch_size: Callable[[], int], start_step: int = 2) -> None:
        self._batch_size, self.start_step = batch_size, start_step
        self.epoch_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._started: float | None = None

    def update_epoch_count(self) -> None:
        self.epoch_count += 1

    def start(self) -> None:
        self._started = self._started or time.perf_counter()

    def stop(self) -> None:
        started, self._started = self._started, None
        self.global_step_count += 1
        if started and self.global_step_count > self.start_step:
            self.total_elapsed_time += time.perf_counter() - started

    def avg_samples_per_sec(self) -> float:
        samples = (self.global_step_count - self.start_step) * self._batch_size()
        return samples / self.total_elapsed_time if self.total_elapsed_time else -float("inf")
