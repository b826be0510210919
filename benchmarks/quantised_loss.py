"""What int8 traffic costs the demo in validation loss. Each seed gives all settings the same start and batches.

zerofit launch --num-procs 4 benchmarks/quantised_loss.py
"""

import statistics
import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from measuring import publish, table

import zerofit

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import pretrain_gpt as demo
from corpus import read_text, windows

SETTINGS = {
    "stage 3": {},
    "quantised weights": {"zero_quantized_weights": True},
    "quantised weights and gradients": {"zero_quantized_weights": True, "zero_quantized_gradients": True},
}
SEEDS, GLOBAL_BATCH, HELD_OUT = (0, 1, 2), 16, 512


def loss_of(engine: zerofit.Engine, batch: Any) -> Any:
    return engine(*batch)


def main() -> None:
    samples = windows(demo.as_tokens(read_text(None)), demo.CONTEXT)
    every = len(samples) // HELD_OUT
    text, held_out = (
        [samples[at] for at in range(len(samples)) if bool(at % every) == trains] for trains in (True, False)
    )
    losses: dict[str, list[float]] = {name: [] for name in SETTINGS}
    for seed in SEEDS:
        for name, settings in SETTINGS.items():
            batch = {"train_batch_size": GLOBAL_BATCH, "train_micro_batch_size_per_gpu": None}
            engine = demo.start_engine(demo.STEPS, batch | {"zero_optimization": {"stage": 3, **settings}}, seed)
            run = zerofit.fit(engine, text, loss_of, steps=demo.STEPS, eval_dataset=held_out, seed=seed, progress=False)
            losses[name].append(run.evaluations[-1]["loss"])
            engine.destroy()
    rows = []
    for name, own in losses.items():
        gaps = ", ".join(f"{mine - exact:+.4f}" for mine, exact in zip(own, losses["stage 3"], strict=True))
        rows.append((name, f"{statistics.mean(own):.4f}", gaps))
    if dist.get_rank() == 0:
        publish(
            Path("build/benchmarks"),
            "quantised-loss.md",
            table(("", "validation loss", "against exact, by seed"), rows),
        )


if __name__ == "__main__":
    main()
