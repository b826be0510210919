"""What the monitors cost: the GPT recipe with every sink and breakdown on, against none, in turns.

zerofit launch --num-procs 2 benchmarks/monitor_cost.py
"""

import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from measuring import alternate, with_spread

import zerofit

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from gpt import GPT

STEPS_IN_A_TURN, TURNS = 10, 60


def main() -> None:
    tokens = torch.randint(256, (8, 128))

    def turn_of(sections: dict[str, Any]) -> Any:
        config = {"zero_optimization": {"stage": 3}, "optimizer": {"type": "AdamW"}} | sections
        engine = zerofit.initialize(GPT(vocabulary=256, context=128, width=96, layers=4, heads=4), config)
        engines.append(engine)
        return lambda: [engine.train_batch([tokens, tokens], lambda e, b: e(*b)) for _ in range(STEPS_IN_A_TURN)]

    engines: list[zerofit.Engine] = []
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        sinks = {
            key: {"enabled": True, "output_path": folder} for key in ("csv_monitor", "jsonl_monitor", "tensorboard")
        }
        everything = sinks | {"wall_clock_breakdown": True, "memory_breakdown": True, "monitor": {"peak_tflops": 1}}
        seconds = alternate({"off": turn_of({}), "on": turn_of(everything), "off again": turn_of({})}, TURNS)
        for engine in engines:
            engine.destroy()
    if engines[0].rank == 0:
        print(f"A step takes {1000 * statistics.median(seconds['off']) / STEPS_IN_A_TURN:.1f} ms.")
        for name in ("on", "off again"):
            print(
                f"{name} / off: {with_spread([a / b for a, b in zip(seconds[name], seconds['off'], strict=True)], 3)}"
            )


if __name__ == "__main__":
    main()
