"""Saves and loads the race's GPT with zerofit, DeepSpeed and torch.distributed.checkpoint."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from measuring import MIB, publish, run_job, table, with_spread

CONTESTANTS = {
    "DeepSpeed stage 2": ("deepspeed", {"stage": 2}),
    "DeepSpeed stage 3": ("deepspeed", {"stage": 3}),
    "torch.distributed.checkpoint, FSDP2": ("fsdp2", {}),
    "zerofit stage 3": ("zerofit", {"stage": 3, "background": False}),
    "zerofit stage 3, in the background": ("zerofit", {"stage": 3, "background": True}),
}
TIMES = {
    "returns": "save returns, s",
    "durable": "is on disk, s",
    "cached": "load from the page cache, s",
    "cold": "load from disk, s",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="on the disk to measure")
    for name, default in {"ranks": 2, "width": 768, "layers": 12, "rounds": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()

    def run(name: str, **changes: Any) -> dict[str, Any]:
        library, settings = CONTESTANTS[name]
        job = {key: getattr(options, key) for key in ("device", "ranks", "width", "layers")}
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            job |= {"library": library, "options": settings, "folder": folder, "memory": False, **changes}
            # Memory that malloc has kept from training would hide what a save takes.
            return run_job("checkpoint_contestant.py", job, {"MALLOC_MMAP_THRESHOLD_": "131072"} if changes else {})

    seconds: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name in list(CONTESTANTS) * options.rounds:
        for kind, times in run(name).items():
            seconds[name, kind] += times
    rows = []
    for name in CONTESTANTS:
        extra = [run(name, memory=True, layers=options.layers * factor) for factor in (1, 2)]
        memory = (", ".join(f"{each[call] / MIB:.0f}" for each in extra) for call in ("save", "load"))
        rows.append((name, *(with_spread(seconds[name, kind]) for kind in TIMES), *memory))
    header = "", *TIMES.values(), "extra MiB in a save, at 1x and 2x the layers", "in a load"
    publish(options.output, "checkpoints.md", table(header, rows))


if __name__ == "__main__":
    main()
