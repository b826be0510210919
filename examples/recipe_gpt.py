"""Pre-trains a small GPT on bytes, with the methods that you name.

zerofit launch --num-procs 2 examples/recipe_gpt.py --optimizer Muon --lr 0.032 --steps 160
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from corpus import read_text, windows
from gpt import GPT
from torch.overrides import TorchFunctionMode
from torch.utils.data import Dataset, random_split

import zerofit
from zerofit import training

CONTEXT = 128


def sample_losses(engine: zerofit.Engine, batch: Any) -> torch.Tensor:
    return F.cross_entropy(engine(batch[0]).mT, batch[1], reduction="none").mean(1)


METHODS = {
    "warmup": lambda: training.SequenceLengthWarmup(start=0.125, until=0.5),
    "average": lambda: training.MovingAverage(decay=0.9),
    "freezing": lambda: training.LayerFreezing(start=0.5, level=0.75),
    "selection": lambda: training.SelectiveBackprop(sample_losses),
}


def load_data(path: Path | None) -> list[Dataset[Any]]:
    """For training and for validation."""
    samples = windows(torch.from_numpy(np.frombuffer(read_text(path).encode(), np.uint8).astype(np.int64)), CONTEXT)
    held_out = min(512, len(samples) // 10)
    return [*random_split(samples, [len(samples) - held_out, held_out], torch.Generator().manual_seed(0))]


class ProductsInFloat32(TorchFunctionMode):
    """Muon multiplies in bf16, which most CPUs emulate slowly. This adds up in fp32 and rounds, as a GPU does."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("matmul", "addmm") and args[0].dtype == torch.bfloat16:
            return function(*(matrix.float() for matrix in args), **kwargs or {}).bfloat16()
        return function(*args, **kwargs or {})


def start(optimizer: str, lr: float, steps: int, seed: int) -> zerofit.Engine:
    torch.manual_seed(seed)
    options = {"lr": lr, "betas": [0.9, 0.95], "weight_decay": 0.01}
    if optimizer == "Muon":
        options["adjust_lr_fn"] = "match_rms_adamw"  # so that one rate serves the matrices and the rest
    schedule = {"warmup_max_lr": lr, "warmup_num_steps": steps // 10, "warmup_type": "linear", "total_num_steps": steps}
    config = {
        "train_micro_batch_size_per_gpu": 8,
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": optimizer, "params": options},
        "scheduler": {"type": "WarmupDecayLR", "params": schedule},
    }
    engine = zerofit.initialize(GPT(vocabulary=256, context=CONTEXT, width=96, layers=4, heads=4), config)
    if optimizer == "Muon" and engine.device.type == "cpu":
        engine.watch_phases(lambda _: ProductsInFloat32(), "update")
    return engine


def next_byte_loss(engine: zerofit.Engine, batch: Any) -> torch.Tensor:
    loss: torch.Tensor = engine(*batch)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's standard library)")
    parser.add_argument("--optimizer", choices=("AdamW", "Muon", "Shampoo"), default="AdamW")
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=[])
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()

    text, held_out = load_data(options.text)
    engine = start(options.optimizer, options.lr, options.steps, seed=0)
    methods = [METHODS[name]() for name in options.methods]
    zerofit.fit(
        engine, text, next_byte_loss, steps=options.steps, eval_dataset=held_out, eval_every=200, callbacks=methods
    )


if __name__ == "__main__":
    main()
