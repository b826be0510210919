"""How the engine's own time grows with layers and tensors, and whether its memory stays flat.

zerofit launch --num-procs 2 benchmarks/scaling.py
"""

import argparse
import functools
import os
import statistics
from pathlib import Path
from typing import Any

import torch
from measuring import MIB, alternate, publish, resident_bytes, table
from torch import Tensor, nn

import zerofit


def tiny_tensors(layers: int, tensors: int) -> nn.Module:
    """So little arithmetic that nearly all of a step is bookkeeping."""
    return _Chain(nn.Sequential(*(nn.Linear(16, 16) for _ in range(tensors // 2))) for _ in range(layers))


class _Chain(nn.Module):
    def __init__(self, blocks: Any) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = x + block(x).tanh()
        return x.square().mean()


def start(model: nn.Module, shared_memory: bool) -> zerofit.Engine:
    config = {"zero_optimization": {"stage": 3}, "communication": {"shared_memory": shared_memory}}
    return zerofit.initialize(model, config | {"optimizer": {"type": "AdamW"}})


def step(engine: zerofit.Engine, x: Tensor) -> None:
    engine.backward(engine(x))
    engine.step()


def plain_step(model: nn.Module, x: Tensor) -> None:
    model(x).backward()
    model.zero_grad()


def own_milliseconds(layers: int, tensors: int, shared_memory: bool) -> float:
    engine, x = start(tiny_tensors(layers, tensors), shared_memory), torch.ones(1, 16)
    both = {
        "engine": functools.partial(step, engine, x),
        "plain": functools.partial(plain_step, tiny_tensors(layers, tensors), x),
    }
    seconds = alternate(both, repeats=20)  # type: ignore[arg-type]
    engine.destroy()
    return 1000 * (statistics.median(seconds["engine"]) - statistics.median(seconds["plain"]))


def resident_mib(shared_memory: bool) -> str:
    engine, x, samples = start(_Chain(nn.Linear(512, 512) for _ in range(12)), shared_memory), torch.ones(16, 512), []
    for _ in range(220):
        step(engine, x)
        samples.append(resident_bytes(os.getpid()) / MIB)
    engine.destroy()
    return f"{max(samples[10:20]):.1f}, {max(samples[-10:]):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    output, rows = parser.parse_args().output, []
    for name, shared in (("shared memory", True), ("gloo", False)):
        base, deep, wide = (own_milliseconds(*shape, shared) for shape in ((20, 10), (200, 10), (20, 100)))
        rows.append((name, f"{base:.0f} ms", f"{deep / base:.1f}x", f"{wide / base:.1f}x", resident_mib(shared)))
    if torch.distributed.get_rank() == 0:
        header = "", "20 layers of 10 tensors", "10x the layers", "10x the tensors", "MiB at steps 20 and 220"
        publish(output, "scaling.md", table(header, rows))


if __name__ == "__main__":
    main()
