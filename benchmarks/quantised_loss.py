"""What int8 traffic costs the demo in validation loss. Each seed gives all settings the same start and batches.

Early training amplifies any change of rounding. So gradients that travel in bf16 serve as a control, and each setting
also takes over the exact run for its second half only.

zerofit launch --num-procs 4 benchmarks/quantised_loss.py
"""

import sys
from pathlib import Path
from typing import Any

import torch.distributed as dist
from measuring import publish, table

import zerofit

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import pretrain_gpt as demo
from corpus import read_text, windows

SETTINGS: dict[str, dict[str, Any]] = {
    "control: gradients in bf16": {"communication_data_type": "bf16"},
    "quantised weights": {"zero_optimization": {"stage": 3, "zero_quantized_weights": True}},
    "quantised weights and gradients": {
        "zero_optimization": {"stage": 3, "zero_quantized_weights": True, "zero_quantized_gradients": True}
    },
}
COMMON = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": None, "zero_optimization": {"stage": 3}}
SEEDS, HELD_OUT = (0, 1, 2), 512
OUTPUT = Path("build/benchmarks")
HALFWAY = OUTPUT / "quantised-loss-halfway"


def loss_of(engine: zerofit.Engine, batch: Any) -> Any:
    return engine(*batch)


def save_halfway(engine: zerofit.Engine) -> None:
    if engine.global_steps == demo.STEPS // 2:
        engine.save_checkpoint(HALFWAY)


def main() -> None:
    samples = windows(demo.as_tokens(read_text(None)), demo.CONTEXT)
    every = len(samples) // HELD_OUT
    text, held_out = (
        [samples[at] for at in range(len(samples)) if bool(at % every) == trains] for trains in (True, False)
    )

    def final_loss(seed: int, settings: dict[str, Any], *, from_halfway: bool = False) -> float:
        engine = demo.start_engine(demo.STEPS, COMMON | settings, seed)
        if not settings:
            engine.add_step_observer(save_halfway)
        if from_halfway:
            engine.load_checkpoint(HALFWAY)
        run = zerofit.fit(engine, text, loss_of, steps=demo.STEPS, eval_dataset=held_out, seed=seed, progress=False)
        engine.destroy()
        return float(run.evaluations[-1]["loss"])

    exact: list[float] = []
    gaps: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in SETTINGS}
    for seed in SEEDS:
        exact.append(final_loss(seed, {}))
        for name, (whole_run, second_half) in gaps.items():
            whole_run.append(final_loss(seed, SETTINGS[name]) - exact[-1])
            second_half.append(final_loss(seed, SETTINGS[name], from_halfway=True) - exact[-1])
    rows = [("exact: the loss itself", ", ".join(f"{loss:.3f}" for loss in exact), "")]
    for name, columns in gaps.items():
        whole, half = (", ".join(f"{gap:+.4f}" for gap in column) for column in columns)
        rows.append((name, whole, half))
    if dist.get_rank() == 0:
        publish(OUTPUT, "quantised-loss.md", table(("", "whole run, by seed", "second half only"), rows))


if __name__ == "__main__":
    main()
