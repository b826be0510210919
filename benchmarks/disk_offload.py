"""Trains a GPT of 1B parameters on one rank with everything on disk, and compares a step with what bounds it."""

import argparse
import functools
import mmap
import operator
import os
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from measuring import alternate, publish, table, with_spread
from torch.utils.checkpoint import checkpoint

import zerofit

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from gpt import GPT

GB, BLOCK, THREADS, SPAN = 10**9, 1 << 22, 8, 1 << 32


def bytes_moved() -> tuple[int, int]:
    """By the kernel's count of what reached the disk, so that the page cache can hide nothing."""
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counts["read_bytes"]), int(counts["write_bytes"])


class BareDisk:
    """Direct I/O on a file of its own, with none of zerofit's code."""

    def __init__(self, folder: Path) -> None:
        self._descriptor = os.open(folder, os.O_TMPFILE | os.O_RDWR | os.O_DIRECT, 0o600)
        os.posix_fallocate(self._descriptor, 0, SPAN)
        self._buffers = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) for _ in range(THREADS)]
        for buffer in self._buffers:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(os.urandom(BLOCK))
        self.seconds(0, SPAN)

    def seconds(self, read: int, written: int) -> float:
        def work(thread: int) -> None:
            for move, size in ((os.preadv, read), (os.pwritev, written)):
                for offset in range(thread * BLOCK, size, THREADS * BLOCK):
                    move(self._descriptor, [self._buffers[thread]], offset % SPAN)

        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(work, range(THREADS)))
        return time.perf_counter() - start


def compute_seconds(options: argparse.Namespace, tokens: torch.Tensor) -> float:
    """Forward and backward in plain PyTorch, of a model that runs one block again and again and so fits."""
    model = GPT(8192, 512, options.width, 1, options.width // 64)
    block: Any = model.blocks[0]
    if options.recompute:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    model.blocks = torch.nn.ModuleList([block] * options.layers)
    seconds = alternate({"pass": lambda: model(tokens, tokens.roll(-1)).backward()}, options.steps)
    return statistics.median(seconds["pass"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(tempfile.gettempdir()), help="needs 21 GB")
    for name, default in {"width": 1536, "layers": 36, "tokens": 512, "steps": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--recompute", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()

    with torch.device("meta"):
        model = GPT(8192, 512, options.width, options.layers, options.width // 64)
    on_disk = {"device": "nvme", "nvme_path": str(options.folder)}
    zero = {"stage": 3, "offload_optimizer": on_disk, "offload_param": on_disk}
    config = {"zero_optimization": zero, "activation_checkpointing": {"enabled": options.recompute}}
    engine = zerofit.initialize(model, config | {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}})
    disk, tokens = BareDisk(options.folder), torch.randint(8192, (1, options.tokens), device=engine.device)

    steps, updates, bare, bare_updates, losses = [], [], [], [], []
    for index in range(1 + options.steps):  # the first makes the optimizer's state
        before, start = bytes_moved(), time.perf_counter()
        engine.backward(loss := engine(tokens, tokens.roll(-1)))
        before_update, middle = bytes_moved(), time.perf_counter()
        engine.step()
        losses.append(loss.item())
        after, end = bytes_moved(), time.perf_counter()
        read, written = map(operator.sub, after, before)
        if index:
            steps.append(end - start)
            updates.append(end - middle)
            bare.append(disk.seconds(read, written))
            bare_updates.append(disk.seconds(*map(operator.sub, after, before_update)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    state = sum(row.measured for row in engine.memory_report().rows if row.tier == "disk")
    engine.destroy()
    compute = compute_seconds(options, tokens.cpu())

    rows = {
        "parameters": f"{sum(p.numel() for p in model.parameters()) / GB:.2f} B",
        "state on disk": f"{state / GB:.1f} GB",
        "peak resident memory, from start-up on": f"{peak:.2f} GiB",
        "loss, first and last": f"{losses[0]:.1f}, {losses[-1]:.1f}",
        "read and written in a step": f"{read / GB:.1f} GB, {written / GB:.1f} GB",
        "step, s": with_spread(steps, 1),
        "the disk alone for those bytes, s": with_spread(bare, 1),
        "the update, s": with_spread(updates, 1),
        "the disk alone for the update's bytes, s": with_spread(bare_updates, 1),
        "compute alone, s": f"{compute:.1f}",
        "step against the longer of the two": f"{statistics.median(steps) / max(statistics.median(bare), compute):.2f}",
    }
    publish(options.output, f"disk-offload-{options.tokens}.md", table(("", "measured"), rows.items()))


if __name__ == "__main__":
    main()
