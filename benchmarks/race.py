"""Races zerofit against DDP, FSDP2 and DeepSpeed on a GPT, and writes a table and a chart."""

import argparse
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measuring import MIB, publish, run_job, table, with_spread

SMALL_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "131072"}
GLOO = {"shared_memory": False}


@dataclass
class Contestant:
    name: str
    library: str
    options: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    cpu_only: bool = False
    by_name_only: bool = False
    update_seconds: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    loss: float = 0
    peak: int = 0


def all_contestants() -> dict[str, Contestant]:
    peers = {"ddp": Contestant("DDP", "ddp"), "fsdp2": Contestant("FSDP2", "fsdp2")}
    peers |= {f"deepspeed{s}": Contestant(f"DeepSpeed stage {s}", "deepspeed", {"stage": s}) for s in (1, 2, 3)}
    ours = {f"zerofit{s}": Contestant(f"zerofit stage {s}", "zerofit", {"stage": s}) for s in (1, 2, 3)}
    variants: dict[str, tuple[str, dict[str, bool], dict[str, str]]] = {
        "gloo": ("shared memory off", GLOO, {}),
        "static": ("shared memory and intents off", GLOO | {"exchange_intents": False}, {}),
        "fallback": ("no compiler", {}, {"ZEROFIT_OPS": "0"}),
    }
    for key, (note, communication, environment) in variants.items():
        options = {"stage": 3, "communication": communication}
        ours[f"zerofit3-{key}"] = Contestant(f"zerofit stage 3, {note}", "zerofit", options, environment, key == "gloo")
    frugal = {
        f"{key}-malloc": Contestant(f"{peer.name}, malloc setting", peer.library, peer.options, SMALL_MALLOC, True)
        for key, peer in peers.items()
        if key in ("ddp", "fsdp2", "deepspeed3")
    }
    offload = {"stage": 2, "zero": {"offload_optimizer": {"device": "cpu", "pin_memory": False}}}
    for library, name in (("deepspeed", "DeepSpeed"), ("zerofit", "zerofit")):
        ours[f"{library}2-offload"] = Contestant(
            f"{name} stage 2, optimizer on the host", library, offload, by_name_only=True
        )
    return {"floor": Contestant("floor: forward and backward only", "floor"), **peers, **frugal, **ours}


def run(contestant: Contestant, options: argparse.Namespace, *, memory: bool) -> dict[str, Any]:
    job = {key: getattr(options, key) for key in ("device", "ranks", "tokens", "width", "layers")}
    job |= {"library": contestant.library, "options": contestant.options}
    job |= {"memory": memory, "steps": 2 if memory else options.steps}
    return run_job("contestant.py", job, contestant.environment)


def draw(contestants: list[Contestant], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, (speed, memory) = plt.subplots(1, 2, sharey=True, figsize=(10, 0.32 * len(contestants) + 1), layout="tight")
    names, colours = (
        [c.name for c in contestants],
        ["#0969da" if c.library == "zerofit" else "#9aa4ae" for c in contestants],
    )
    for axes, title, values, digits in (
        (speed, "seconds per step", [statistics.median(c.seconds) for c in contestants], "%.2f"),
        (memory, "peak memory of all ranks, MiB", [c.peak / MIB for c in contestants], "%.0f"),
    ):
        axes.bar_label(axes.barh(names, values, color=colours), fmt=digits, padding=3)
        axes.set(title=title, xticks=[], xmargin=0.12)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    speed.invert_yaxis()
    figure.savefig(path, dpi=100)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", nargs="+", choices=list(all_contestants()), metavar="NAME", help="of %(choices)s")
    numbers = {"ranks": 2, "tokens": 128, "width": 768, "layers": 12, "rounds": 3, "steps": 4}
    for name, default in numbers.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=name)
    parser.add_argument("--no-memory", action="store_true", help="skip the runs that measure memory")
    parser.add_argument("--name", default="reference", help="for the files")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    chosen = [
        c for key, c in all_contestants().items() if (key in options.only if options.only else not c.by_name_only)
    ]
    contestants = [c for c in chosen if options.device == "cpu" or not c.cpu_only]
    for index in range(options.rounds):
        # The malloc setting is here for its memory; one round shows what it costs.
        for contestant in (c for c in contestants if not index or c.environment != SMALL_MALLOC):
            measured = run(contestant, options, memory=False)
            contestant.seconds += measured["seconds"]
            contestant.update_seconds += measured["update"]
            contestant.loss = measured["loss"]
            print(f"round {index + 1}: {contestant.name}: {with_spread(measured['seconds'])} s", file=sys.stderr)
    for contestant in () if options.no_memory else contestants:
        contestant.peak = run(contestant, options, memory=True)["peak"]

    # On a GPU, engine.step() returns before its work is done.
    updates = [
        with_spread(c.update_seconds) if c.update_seconds and options.device == "cpu" else "" for c in contestants
    ]
    rows = [
        (c.name, with_spread(c.seconds), update, round(c.peak / MIB) or "", f"{c.loss:.4f}")
        for c, update in zip(contestants, updates, strict=True)
    ]
    name = f"race-{options.name}"
    publish(options.output, f"{name}.md", table(("", "step, s", "engine.step(), s", "peak, MiB", "last loss"), rows))
    if not options.no_memory:
        draw(contestants, options.output / f"{name}.png")
    losses = [c.loss for c in contestants if c.library != "floor"]
    if losses and max(losses) - min(losses) > 1e-3 * max(losses):
        raise SystemExit("The contestants did not reach the same loss, so they did not do the same work.")


if __name__ == "__main__":
    main()
