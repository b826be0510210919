"""Time to a fixed validation loss for the GPT recipe: AdamW against other optimizers and the methods.

zerofit launch --num-procs 2 benchmarks/time_to_loss.py search    # losses alone, so the machine may be busy
zerofit launch --num-procs 2 benchmarks/time_to_loss.py race      # the times

The target is the loss of AdamW at its best rate. A schedule decays to 0, so a run is only good at its end: the search
looks for each contender's best rate, and then for its shortest schedule that meets the target. The race runs those
on three other seeds.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from measuring import publish, table

import zerofit

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import recipe_gpt as recipe

CONTENDERS = """AdamW AdamW+warmup AdamW+average AdamW+freezing AdamW+selection
    Muon Muon+warmup Muon+warmup+freezing Shampoo""".split()
BASE_STEPS, FIRST_RATE, SEARCH_SEED, RACE_SEEDS = 400, 4e-3, 0, (1, 2, 3)


class Runs:
    def __init__(self) -> None:
        self._text, self._held_out = recipe.load_data(None)
        self.is_first = False

    def run(self, contender: str, rate: float, steps: int, seed: int) -> tuple[float, float]:
        """The validation loss, and the seconds of training."""
        optimizer, *names = contender.split("+")
        engine, methods = recipe.start(optimizer, rate, steps, seed), [recipe.METHODS[name]() for name in names]
        ends, start = [], time.perf_counter()
        engine.add_step_observer(lambda _: ends.append(time.perf_counter()))
        options: dict[str, Any] = {"eval_dataset": self._held_out, "callbacks": methods, "seed": seed}
        run = zerofit.fit(engine, self._text, recipe.next_byte_loss, steps=steps, progress=False, **options)
        loss, self.is_first = run.evaluations[-1]["loss"], engine.rank == 0
        engine.destroy()
        if self.is_first:
            print(f"{contender}, rate {rate:g}, {steps} steps, seed {seed}: {loss:.4f} in {ends[-1] - start:.1f} s")
        return loss, ends[-1] - start

    def best_rate(self, contender: str, rate: float, steps: int) -> tuple[float, float]:
        """Doubles or halves the rate until both neighbours are worse."""
        losses: dict[float, float] = {}
        while missing := [each for each in (rate, rate * 2, rate / 2) if each not in losses]:
            losses |= {each: self.run(contender, each, steps, SEARCH_SEED)[0] for each in missing}
            rate = min(losses, key=losses.__getitem__)
        return rate, losses[rate]

    def fewest_steps(self, contender: str, rate: float, steps: int, loss: float, target: float) -> int:
        """Moves by a fifth until the target is crossed, interpolates, and rounds up to 10."""
        factor = 0.8 if loss <= target else 1.25
        while True:
            other = round(steps * factor)
            other_loss = self.run(contender, rate, other, SEARCH_SEED)[0]
            if (other_loss <= target) != (loss <= target):
                return -int(-(steps + (other - steps) * (target - loss) / (other_loss - loss)) // 10) * 10
            steps, loss = other, other_loss


def search(runs: Runs) -> dict[str, tuple[float, int]]:
    rate, target = runs.best_rate("AdamW", FIRST_RATE, BASE_STEPS)
    found = {"AdamW": (rate, BASE_STEPS)}
    for contender in CONTENDERS[1:]:
        start, steps = found.get(contender.partition("+")[0], (rate, BASE_STEPS // 2))
        best, loss = runs.best_rate(contender, start, steps)
        found[contender] = best, runs.fewest_steps(contender, best, steps, loss, target)
    return found


def race(runs: Runs, found: dict[str, tuple[float, int]]) -> str:
    results: dict[str, list[tuple[float, float]]] = {contender: [] for contender in found}
    for seed in RACE_SEEDS:  # in turns, so that a slow minute hits all alike
        for contender, (rate, steps) in found.items():
            results[contender].append(runs.run(contender, rate, steps, seed))
    rows = []
    for contender, (rate, steps) in found.items():
        losses, seconds = zip(*results[contender], strict=True)
        gains = [base / own for (_, base), own in zip(results["AdamW"], seconds, strict=True)]
        spread = f"{statistics.mean(losses):.3f} ({min(losses):.3f}-{max(losses):.3f})"
        gain = f"{statistics.median(gains):.2f}x ({min(gains):.2f}-{max(gains):.2f})"
        rows.append((contender.replace("+", " + "), rate, steps, spread, f"{statistics.median(seconds):.1f}", gain))
    return table(("", "rate", "steps", "validation loss", "seconds", "speed-up"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("phase", choices=("search", "race"))
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    options, runs = parser.parse_args(), Runs()
    if options.phase == "search":
        name, text = "time-to-loss.json", json.dumps(search(runs))
    else:
        name, text = "time-to-loss.md", race(runs, json.loads((options.output / "time-to-loss.json").read_text()))
    if runs.is_first:
        publish(options.output, name, text)


if __name__ == "__main__":
    main()
