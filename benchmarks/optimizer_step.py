"""The whole optimizer step on one CPU thread: norm, clip, AdamW and the bf16 copy, on one flat tensor."""

import argparse
import os
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from measuring import alternate, publish, table, with_spread

from zerofit.ops.kernels import CpuKernels
from zerofit.optim.stepper import Operand, Stepper

Run = tuple[Callable[[], None], torch.Tensor]


def tensors(size: int) -> tuple[torch.nn.Parameter, torch.Tensor, torch.Tensor]:
    torch.manual_seed(0)
    master = torch.nn.Parameter(torch.randn(size))
    return master, torch.randn(size), master.detach().bfloat16()


def with_zerofit(size: int) -> Run:
    master, gradient, copy = tensors(size)
    kernels = CpuKernels()
    stepper = Stepper(torch.optim.AdamW([master]), kernels)

    def step() -> None:
        norm = kernels.sum_squares([gradient]).item() ** 0.5
        stepper.step({master: Operand(master.data, gradient, copy)}, min(1, 1 / norm))

    return step, copy


def with_peer(size: int, make: Callable[[list[torch.nn.Parameter]], Any]) -> Run:
    master, gradient, copy = tensors(size)
    master.grad = gradient
    optimizer = make([master])

    def step() -> None:
        torch.nn.utils.clip_grad_norm_([master], 1.0, foreach=True)
        optimizer.step()
        copy.copy_(master.detach())

    return step, copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=46_000_000, help="elements; the default is one rank's in the race")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # DeepSpeed looks for ninja there
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    torch.set_num_threads(1)
    runs = {
        "zerofit": with_zerofit(options.size),
        "torch's fused AdamW": with_peer(options.size, lambda p: torch.optim.AdamW(p, fused=True)),
        "DeepSpeed's CPU Adam": with_peer(options.size, lambda p: DeepSpeedCPUAdam(p, weight_decay=0.01)),
    }
    seconds = alternate({name: step for name, (step, _) in runs.items()}, repeats=15)
    for _, copy in runs.values():
        torch.testing.assert_close(copy, runs["zerofit"][1], rtol=2**-7, atol=1e-3)
    ours = statistics.median(seconds["zerofit"])
    rows = [
        (name, with_spread([1000 * s for s in times], 0), f"{statistics.median(times) / ours:.2f}")
        for name, times in seconds.items()
    ]
    publish(options.output, "optimizer-step.md", table(("", "step, ms", "against zerofit"), rows))


if __name__ == "__main__":
    main()
