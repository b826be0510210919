"""A classic DeepSpeed script, with no word of zerofit in it. It trains a small GPT on bytes.

zerofit launch --as-deepspeed --num-procs 2 examples/deepspeed_loop.py --deepspeed_config examples/deepspeed_loop.json
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import deepspeed
import torch
from corpus import read_text, windows
from gpt import GPT


def main() -> None:
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--local_rank", type=int, default=0)
    parser.add_argument("--text", type=Path, help="a text file (default: Python's standard library)")
    parser.add_argument("--steps", type=int, default=30)
    args = parser.parse_args()

    torch.manual_seed(0)
    dataset = windows(torch.tensor(list(read_text(args.text).encode())), 64)
    model = GPT(vocabulary=256, context=64, width=384, layers=6, heads=6)
    engine, optimizer, loader, _ = deepspeed.initialize(
        args=args, model=model, model_parameters=model.parameters(), training_data=dataset
    )

    # A resumed run skips the batches that it has had.
    first, last = (steps * engine.gradient_accumulation_steps() for steps in (engine.global_steps, args.steps))
    began = time.perf_counter()
    for tokens, targets in itertools.islice(loader, first, last):
        loss = engine(tokens.to(engine.device), targets.to(engine.device))
        engine.backward(loss)
        updates, rate = engine.is_gradient_accumulation_boundary(), optimizer.param_groups[0]["lr"]
        engine.step()
        if updates and engine.global_rank == 0:
            seconds, began = time.perf_counter() - began, time.perf_counter()
            print(json.dumps({"step": engine.global_steps, "loss": loss.item(), "lr": rate, "seconds": seconds}))


if __name__ == "__main__":
    main()
