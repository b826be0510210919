"""One rank of a 70B Llama in a simulated job: whether its time and its bookkeeping grow with the number of ranks.

It allocates and computes for real, on 2 tokens, and takes about 8 GiB. Only the other ranks are missing.
"""

import argparse
import cProfile
import gc
import json
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from fake_world import count_calls, fake_world
from measuring import publish, table

import zerofit

LLAMA_70B = json.loads(Path(__file__).with_name("llama-70b.json").read_text())
TENSOR_SIZE = 8
MESHES = ((256, 32), (1024, 32), (1024, 128))


def timed(action: Any) -> tuple[Any, float, int]:
    """The result, the seconds, and the number of Python's calls."""
    start, profile = time.perf_counter(), cProfile.Profile()
    result = profile.runcall(action)
    return result, time.perf_counter() - start, count_calls(profile)


def measure(ranks: int, shard_size: int, sizes: dict[str, Any]) -> list[object]:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    config = {
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW"},
        "zero_optimization": {"stage": 3, "shard_size": shard_size},
        "tensor_parallel": {"size": TENSOR_SIZE},
    }
    tokens = torch.zeros(1, 2, dtype=torch.int64)
    with fake_world(ranks):
        engine, setting_up, _ = timed(lambda: zerofit.initialize(model, config))

        def step() -> None:
            engine.backward(engine(input_ids=tokens, labels=tokens).loss)
            engine.step()

        step()
        _, seconds, calls = timed(step)
        state, skipped = engine.memory_report().measured / 2**30, engine.skipped_steps
        engine.destroy()
    if skipped:
        raise SystemExit("A step was skipped, so its update was not measured.")
    return [
        ranks,
        f"{ranks // shard_size // TENSOR_SIZE} x {shard_size} x {TENSOR_SIZE}",
        f"{setting_up:.1f}",
        f"{seconds:.1f}",
        f"{calls:,}",
        f"{state:.2f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"), help="a folder")
    options, rows = parser.parse_args(), []
    narrow = LLAMA_70B | {"hidden_size": 128, "intermediate_size": 64, "vocab_size": 64}
    measure(16, 2, narrow | {"num_hidden_layers": 1})  # for the imports
    for name, sizes, meshes in (("70B, narrowed", narrow, ((16, 2), *MESHES)), ("70B", LLAMA_70B, MESHES)):
        for mesh in meshes:
            gc.collect()
            rows.append([name, *measure(*mesh, sizes)])
            print(*rows[-1], flush=True)
    header = "", "ranks", "replicate x shard x tensor", "set-up, s", "step, s", "Python's calls in a step", "state, GiB"
    publish(options.output, "large-world.md", table(header, rows))


if __name__ == "__main__":
    main()
