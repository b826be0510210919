"""Train a small GPT on bytes of text, and print a sample.

zerofit launch --num-procs 2 examples/pretrain_gpt.py
"""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from corpus import read_text, windows
from gpt import GPT

import zerofit

CONTEXT, STEPS = 64, 500


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small GPT on bytes of text, and print a sample.")
    parser.add_argument("--text", type=Path, help="a text file (default: the Python standard library's source)")
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--stage", type=int, default=3, help="ZeRO stage, 0 to 3")
    parser.add_argument("--bf16", action="store_true", help="compute in bf16")
    parser.add_argument("--bf16-moments", action="store_true", help="keep AdamW's moments in bf16")
    parser.add_argument("--prompt", default="def ")
    options = parser.parse_args()
    if options.steps < 1 or not options.prompt:
        parser.error("--steps must be at least 1, and --prompt must not be empty")
    return options


def as_tokens(text: str) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int64))


def build_model() -> GPT:
    return GPT(vocabulary=256, context=CONTEXT, width=128, layers=8, heads=4)


def start_engine(steps: int, sections: dict[str, Any], seed: int = 0) -> zerofit.Engine:
    torch.manual_seed(seed)
    schedule = {"total_num_steps": steps, "warmup_num_steps": 30, "warmup_type": "linear", "cos_min_ratio": 0.1}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-3, "betas": [0.9, 0.95], "weight_decay": 0.01}},
        "scheduler": {"type": "WarmupCosineLR", "params": schedule},
    }
    return zerofit.initialize(build_model(), config | sections)


def train(engine: zerofit.Engine, text: str, steps: int) -> list[float]:
    losses: list[float] = []
    engine.add_step_observer(lambda engine: losses.append(engine.step_loss or 0))
    zerofit.fit(engine, windows(as_tokens(text), CONTEXT), lambda engine, batch: engine(*batch), steps=steps)
    if not losses:
        raise SystemExit(f"The run has made its {steps} steps already.")
    return losses


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text)
    bf16 = {"enabled": options.bf16, "bf16_optimizer_states": options.bf16_moments}
    engine = start_engine(options.steps, {"zero_optimization": {"stage": options.stage}, "bf16": bf16})

    start = time.perf_counter()
    losses = train(engine, text, options.steps)
    seconds = time.perf_counter() - start

    # At stage 3 every rank takes part in a forward pass, so every rank generates.
    sample = engine.generate(as_tokens(options.prompt)[None].to(engine.device), 240)[0]
    memory = engine.memory_report()
    held, unsharded = memory.planned / 2**20, memory.unsharded / 2**20
    if engine.rank == 0:
        printable = (
            c if c.isprintable() or c == "\n" else " " for c in bytes(sample.tolist()).decode(errors="replace")
        )
        print(f"\n{''.join(printable)}\n\n{memory}\n")
        print(f"Loss: {losses[0]:.2f} -> {statistics.mean(losses[-20:]):.2f}")
        print(f"Stage {options.stage} on {engine.world_size} x {engine.device.type}, kernels: {engine.kernels}")
        print(f"Throughput: {len(losses) * engine.train_batch_size() * CONTEXT / seconds:,.0f} tokens/s")
        print(f"Model state per rank: {held:.1f} MiB, against {unsharded:.1f} MiB unsharded")
    engine.destroy()


if __name__ == "__main__":
    main()
