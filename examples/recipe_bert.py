"""Fine-tunes a BERT to tell from a docstring which package of Python's standard library it is in.

zerofit launch --num-procs 2 examples/recipe_bert.py
"""

import argparse
import ast
import sysconfig
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import TensorDataset, random_split

import zerofit
from zerofit import training

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest")


def docstrings(package: str) -> list[str]:
    files = sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py"))
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    found = (ast.get_docstring(node) for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return list(dict.fromkeys(filter(None, found)))


def loss_of(engine: zerofit.Engine, batch: Any) -> torch.Tensor:
    return F.cross_entropy(engine(input_ids=batch[0], attention_mask=batch[1]).logits, batch[2])


def accuracy_of(engine: zerofit.Engine, batch: Any) -> dict[str, torch.Tensor]:
    logits = engine(input_ids=batch[0], attention_mask=batch[1]).logits
    return {"accuracy": (logits.argmax(1) == batch[2]).float().mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a BERT")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--output", type=Path, help="a folder for the averaged model")
    options = parser.parse_args()

    texts, labels = zip(*((text, at) for at, name in enumerate(PACKAGES) for text in docstrings(name)), strict=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    encoded = tokenizer(list(texts), padding=True, truncation=True, max_length=32, return_tensors="pt")
    samples = TensorDataset(encoded["input_ids"], encoded["attention_mask"], torch.tensor(labels))
    train, test = random_split(samples, [0.8, 0.2], torch.Generator().manual_seed(0))

    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model, num_labels=len(PACKAGES))
    config = {
        "train_batch_size": 32,
        "train_micro_batch_size_per_gpu": "auto",
        "zero_optimization": {"stage": 2},
        "optimizer": {"type": "AdamW", "params": {"lr": 2e-4, "weight_decay": 0.01}},
    }
    engine = zerofit.initialize(model, config)
    methods = [training.LabelSmoothing(len(PACKAGES), targets=2), training.LayerFreezing(), training.MovingAverage(0.9)]
    zerofit.fit(
        engine, train, loss_of, epochs=options.epochs, eval_dataset=test, eval_fn=accuracy_of, callbacks=methods
    )
    if options.output:
        with training.averaged_weights(engine):
            engine.export(options.output)


if __name__ == "__main__":
    main()
