"""Pipelines behind a slow link, beside stage 3: a step's time, the share of it that ranks idle, memory and bytes.

It needs iproute2 and `unshare`. In the first table 2 ranks compute, each on a core. In the second, 4 ranks have a tiny
model and sleep for each product of matrices, so that the machine's cores do not matter.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from contestant import engine_config
from measuring import (
    MIB,
    Peak,
    behind_a_link,
    finish_job,
    join_job,
    publish,
    resident_bytes,
    run_job,
    sent_so_far,
    table,
    with_spread,
)
from torch import Tensor, nn

from zerofit import torch_internals

LAYERS, WARM_UP, PRODUCT_SECONDS = 8, 2, 0.004
Step = Callable[[Tensor], float]


class Shape(NamedTuple):
    ranks: int
    width: int
    tokens: int
    samples: int
    """In a step. Each is a micro-batch."""
    vocabulary: int


COMPUTING, SLEEPING = Shape(2, 512, 256, 8, 2048), Shape(4, 64, 16, 8, 64)
DEEPSPEEDS, STAGE_3 = "DeepSpeed's pipeline", "zerofit stage 3"
CONTESTANTS = {
    "DeepSpeed stage 3": ("deepspeed", None),
    STAGE_3: ("zerofit", None),
    DEEPSPEEDS: ("deepspeed", "1f1b"),
    **{f"zerofit, {name}": ("zerofit", name) for name in ("1f1b", "interleaved", "zero_bubble")},
}


def build_model(shape: Shape = COMPUTING) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": shape.width, "intermediate_size": shape.width * 11 // 4, "num_hidden_layers": LAYERS}
    config = LlamaConfig(vocab_size=shape.vocabulary, num_attention_heads=shape.width // 64, use_cache=False, **sizes)
    return LlamaForCausalLM(config)


def settings_of(shape: Shape, schedule: str | None) -> dict[str, Any]:
    config = engine_config(stage=0 if schedule else 3) | {"train_batch_size": shape.samples}
    return config | ({"pipeline": {"stages": shape.ranks, "schedule": schedule}} if schedule else {})


def next_token_loss(logits: Tensor, tokens: Tensor) -> Tensor:
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())


def with_zerofit(model: nn.Module, shape: Shape, schedule: str | None) -> Step:
    import zerofit

    engine = zerofit.initialize(model, settings_of(shape, schedule) | {"communication": {"shared_memory": False}})

    def step(tokens: Tensor) -> float:
        share = tokens.chunk(engine.data_parallel_size)[engine.data_parallel_rank]
        return engine.train_batch(share, lambda engine, each: next_token_loss(engine(each).logits, each))

    return step


class _Layer(nn.Module):
    """DeepSpeed wants a list of layers that each take only the one before's output."""

    def __init__(self, layer: nn.Module, positions: Any) -> None:
        super().__init__()
        self.layer, self._positions = layer, positions

    def forward(self, hidden: Tensor) -> Any:
        return self.layer(hidden, position_embeddings=self._positions)


def with_deepspeed(model: Any, shape: Shape, schedule: str | None) -> Step:
    import deepspeed

    config = {key: value for key, value in settings_of(shape, schedule).items() if key != "pipeline"}
    if not schedule:
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

        def step(tokens: Tensor) -> float:
            losses = []
            for each in tokens.chunk(shape.ranks)[dist.get_rank()].split(1):
                engine.backward(loss := next_token_loss(engine(each).logits, each))
                losses.append(loss.item())
                engine.step()
            dist.all_reduce(total := torch.tensor(sum(losses) / len(tokens)))
            return float(total)

        return step
    deepspeed.init_distributed("gloo")
    body, per_stage = model.model, LAYERS // shape.ranks
    positions = body.rotary_emb(torch.empty(0), torch.arange(shape.tokens)[None])
    layers: list[nn.Module] = [_Layer(layer, positions) for layer in body.layers]
    layers[0], layers[-1] = (
        nn.Sequential(body.embed_tokens, layers[0]),
        nn.Sequential(layers[-1], body.norm, model.lm_head),
    )
    # The same cuts as zerofit's. The other stages' weights are dropped, as a LayerSpec would never build them.
    for layer in layers[: dist.get_rank() * per_stage] + layers[(dist.get_rank() + 1) * per_stage :]:
        layer.to("meta")
    module = deepspeed.pipe.PipelineModule(layers, shape.ranks, loss_fn=next_token_loss, partition_method="uniform")
    engine = deepspeed.initialize(model=module, model_parameters=module.parameters(), config=config)[0]
    return lambda tokens: float(engine.train_batch(iter([(each, each) for each in tokens.split(1)])))


class _SleepingProducts(torch_internals.TorchDispatchMode):
    seconds = 0.0

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.mm.default or operation is torch.ops.aten.addmm.default:
            start = time.perf_counter()
            time.sleep(PRODUCT_SECONDS)
            self.seconds += time.perf_counter() - start
        return operation(*args, **kwargs or {})


def measure_on_a_rank() -> None:
    job, device = join_job()
    shape, (library, schedule) = Shape(*job["shape"]), CONTESTANTS[job["name"]]
    step = (with_zerofit if library == "zerofit" else with_deepspeed)(build_model(shape), shape, schedule)
    generator, sleep = torch.Generator().manual_seed(0), _SleepingProducts()
    seconds, idle, marks, peak = [], [], [sent_so_far()], None
    for index in range(WARM_UP + job["steps"] + 1):
        if index == WARM_UP + job["steps"]:  # sampling it would slow the timed steps
            peak = Peak(device, lambda: resident_bytes(os.getpid()), 0.01)
        tokens = torch.randint(shape.vocabulary, (shape.samples, shape.tokens), generator=generator)
        start, busy = time.perf_counter(), -time.thread_time() - sleep.seconds
        with sleep if shape == SLEEPING else nullcontext():
            loss = step(tokens)
        dist.all_reduce(all_busy := torch.tensor(busy + time.thread_time() + sleep.seconds))
        seconds.append(time.perf_counter() - start)
        idle.append(1 - float(all_busy) / shape.ranks / seconds[-1])
        marks.append(sent_so_far())
    dist.all_reduce(most := torch.tensor(peak.stop() if peak else 0), dist.ReduceOp.MAX)
    timed = {"seconds": seconds[WARM_UP:-1], "idle": idle[WARM_UP:-1]}
    finish_job(job, timed | {"sent": marks[-1] - marks[-2], "peak": int(most), "loss": loss})


def planned(name: str) -> int:
    """The bytes that all ranks send."""
    from zerofit.config import load_config
    from zerofit.planner.rows import Scenario
    from zerofit.planner.table import make_table

    config, (ranks, _, tokens, *_) = load_config(settings_of(COMPUTING, CONTESTANTS[name][1])), COMPUTING
    rows = make_table(Scenario(f"{__file__}:build_model", ranks, 2**40, None, (tokens,), True, config)).rows
    row = next(row for row in rows if (row.stage, row.micro_batch) == (config.zero_optimization.stage, 1))
    return ranks * (row.traffic_per_step["network"] + row.sent_between_stages)


def race(shape: Shape, names: list[str], rounds: int, gbit: int) -> str:
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            job = {"name": name, "shape": shape, "steps": 4, "ranks": shape.ranks, "device": "cpu"}
            runs[name].append(run_job("pipeline.py", job, {"GLOO_SOCKET_IFNAME": "lo"}, under=behind_a_link(gbit)))

    def every(name: str, key: str) -> list[float]:
        return [each for run in runs[name] for each in run[key]]

    rows = []
    for name, (run, *_) in runs.items():
        ratio = statistics.median(every(name, "seconds")) / statistics.median(every(DEEPSPEEDS, "seconds"))
        row = [
            name,
            with_spread(every(name, "seconds")),
            f"{ratio:.2f}",
            f"{statistics.median(every(name, 'idle')):.0%}",
        ]
        if shape == COMPUTING:
            plan = planned(name) if CONTESTANTS[name][0] == "zerofit" else None
            row += [f"{statistics.median(each['peak'] for each in runs[name]) / MIB:,.0f}", f"{run['sent'] / MIB:,.1f}"]
            row += [f"{plan / MIB:,.1f} ({plan / run['sent'] - 1:+.1%})" if plan else ""]
        rows.append([*row, f"{run['loss']:.4f}"])
    memory = ("peak of a rank, MiB", "sent, MiB", "planned, MiB") if shape == COMPUTING else ()
    return table(("", "step, s", "ratio", "idle", *memory, "last loss"), rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbit", type=int, default=1, help="for all ranks together")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    pipelines = [name for name, (_, schedule) in CONTESTANTS.items() if schedule]
    races = (COMPUTING, list(CONTESTANTS)), (SLEEPING, pipelines)
    publish(options.output, "pipeline.md", "\n\n".join(race(*each, options.rounds, options.gbit) for each in races))


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
