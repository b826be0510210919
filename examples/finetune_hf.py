"""Fine-tune a Hugging Face language model.

zerofit launch --num-procs 2 examples/finetune_hf.py distilbert/distilgpt2 --compare
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from corpus import read_text, windows
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import zerofit

LEARNING_RATE = 5e-5


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tune a Hugging Face language model.")
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--text", type=Path, help="a text file (default: the Python standard library's source)")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--stage", type=int, default=3, help="ZeRO stage, 0 to 3")
    parser.add_argument("--batch-size", type=int, default=2, help="on each rank")
    parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
    parser.add_argument("--output", type=Path, help="a folder to export the model to")
    parser.add_argument("--checkpoints", help="a folder to save the run in every 5 steps, and to resume it from")
    parser.add_argument(
        "--compare",
        action="store_true",
        help="turn dropout off, train on the same batches in plain PyTorch too, and fail if a loss differs by 1e-4",
    )
    options = parser.parse_args()
    if options.compare and options.checkpoints:
        parser.error("--compare needs a run from the start, so leave out --checkpoints")
    return options


def load_model(options: argparse.Namespace) -> Any:
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train(not options.compare)


def plain_pytorch_losses(model: Any, batches: list[torch.Tensor]) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    options = parse_arguments()
    logging.disable_progress_bar()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = read_text(options.text)[: None if options.text else 500_000]
    dataset = windows(torch.tensor(tokenizer(text, verbose=False).input_ids), options.length)

    model = load_model(options)
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": options.batch_size,
        "zero_optimization": {"stage": options.stage},
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE}},
    }
    if options.checkpoints:
        config["checkpoint"] = {"dir": options.checkpoints, "every_steps": 5, "keep_last": 2, "auto_resume": True}
    engine = zerofit.initialize(model, config)

    losses, global_batches = [], []
    epochs = itertools.repeat(engine.dataloader(dataset))
    for tokens, _ in itertools.islice(
        itertools.chain.from_iterable(epochs), max(0, options.steps - engine.global_steps)
    ):
        loss = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()

        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / engine.world_size)
        if engine.rank == 0:
            print(f"step {engine.global_steps}: loss {losses[-1]:.6f}")
        if options.compare:
            shares = [torch.empty_like(tokens) for _ in range(engine.world_size)]
            dist.all_gather(shares, tokens)
            global_batches.append(torch.cat(shares))

    if options.output:
        engine.export(options.output)
    if options.output and engine.rank == 0:
        tokenizer.save_pretrained(options.output)
    engine.destroy()

    if options.compare and engine.rank == 0:
        expected = plain_pytorch_losses(load_model(options).to(engine.device), global_batches)
        gap = max(abs(ours - theirs) for ours, theirs in zip(losses, expected, strict=True))
        print(f"Largest difference from plain PyTorch's loss over {len(losses)} steps: {gap:.1e}")
        raise SystemExit(gap > 1e-4)


if __name__ == "__main__":
    main()
