"""A rank's memory as the limit counts it, and a clock that waits for the device."""

import contextlib
import gc
import time
from pathlib import Path

import torch

from zerofit.device import release_free_heap
from zerofit.launcher.memory import resident_bytes


class Gauge:
    """On the CPU it is RSS, and the launcher's agent enforces the limit."""

    def now(self) -> float:
        return time.perf_counter()

    def pace(self, after_seconds: float) -> float:
        """How long a fixed product takes just now, measured for a small share of the time that has passed.

        Cores that a virtual machine shares with others can halve their speed from one trial to the next.
        """
        matrix = torch.ones(256, 256, device="cpu")
        product, count, start = matrix @ matrix, 0, self.now()
        while self.now() - start < min(max(after_seconds / 20, 0.002), 0.1) or not count:
            torch.mm(matrix, matrix, out=product)
            count += 1
        return (self.now() - start) / count

    def used(self) -> int:
        return resident_bytes()

    def peak(self) -> int:
        return resident_bytes(peak=True)

    def reset_peak(self) -> None:
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def release(self) -> None:
        """Give back what the allocator only caches."""
        gc.collect()
        release_free_heap()

    def enforce(self, limit: int) -> None:
        return None


class CudaGauge(Gauge):
    """Tensors, plus all else on the GPU. torch's cache does not count, since it gives way when memory is short."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def _outside_torch(self) -> int:
        free, total = torch.cuda.mem_get_info(self._device)
        return total - free - torch.cuda.memory_reserved(self._device)

    def now(self) -> float:
        torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def pace(self, after_seconds: float) -> float:
        """A rank has its GPU to itself."""
        return 1.0

    def used(self) -> int:
        return self._outside_torch() + torch.cuda.memory_allocated(self._device)

    def peak(self) -> int:
        return self._outside_torch() + torch.cuda.max_memory_allocated(self._device)

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._device)

    def release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def enforce(self, limit: int) -> None:
        share = (limit - self._outside_torch()) / torch.cuda.mem_get_info(self._device)[1]
        torch.cuda.set_per_process_memory_fraction(min(max(share, 0.0), 1.0), self._device)


def gauge_for(device: torch.device) -> Gauge:
    return CudaGauge(device) if device.type == "cuda" else Gauge()
