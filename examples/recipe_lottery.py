"""Looks for a lottery ticket in a convolutional net: train, prune half, rewind to the first epoch, and again.

The data is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.

zerofit launch --num-procs 2 examples/recipe_lottery.py
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import zerofit
from zerofit import training


def loss_of(engine: zerofit.Engine, batch: Any) -> torch.Tensor:
    return F.cross_entropy(engine(batch[0]), batch[1])


def accuracy_of(engine: zerofit.Engine, batch: Any) -> dict[str, torch.Tensor]:
    return {"accuracy": (engine(batch[0]).argmax(1) == batch[1]).float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--checkpoints", type=Path, default=Path("build/lottery"), help="a folder")
    options = parser.parse_args()

    digits = load_digits()
    samples = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
    train, test = random_split(samples, [0.8, 0.2], torch.Generator().manual_seed(0))
    torch.manual_seed(0)
    convolutions = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    model = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(256, 10))
    config = {
        "train_batch_size": 96,
        "zero_optimization": {"stage": 3},
        "optimizer": {"type": "AdamW", "params": {"lr": 5e-3}},
    }
    engine = zerofit.initialize(model, config)
    if engine.global_steps:
        raise SystemExit("A checkpoint does not tell which round it is from. Run this without checkpoint.auto_resume.")
    methods = [training.MixUp(classes=10), training.ChannelsLast()]

    zerofit.fit(engine, train, loss_of, epochs=1, callbacks=methods, progress=False)
    engine.save_checkpoint(options.checkpoints, "early")
    for halvings in range(options.rounds + 1):
        if halvings:
            training.prune(engine, sparsity=1 - 0.5**halvings)
            training.rewind(engine, options.checkpoints, "early")
        zerofit.fit(engine, train, loss_of, epochs=options.epochs, callbacks=methods, progress=False)
        accuracy = training.evaluate(engine, test, accuracy_of)["accuracy"]
        if engine.rank == 0:
            print(f"{0.5**halvings:6.1%} of the weights: accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
