"""A mixture of experts on 4 ranks behind a slow link: a step's time and bytes, and the planner's bytes.

It needs iproute2 and `unshare`. The model is Qwen3-30B-A3B at an eighth of its widths, with 4 random layers.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from contestant import LIBRARIES, engine_config
from measuring import MIB, behind_a_link, finish_job, join_job, publish, run_job, sent_so_far, table, with_spread
from torch import Tensor, nn

RANKS, VOCABULARY, LENGTH, WARM_UP = 4, 2048, 512, 2


class Contestant(NamedTuple):
    library: str
    stage: int
    experts: int = 1
    """The expert-parallel size."""

    @property
    def sections(self) -> dict[str, Any]:
        return {"expert_parallel": {"enabled": True, "autoep_size": self.experts}} if self.experts > 1 else {}


STAGE_3, EXPERT_PARALLEL = "zerofit stage 3", "zerofit stage 3, expert size 4"
CONTESTANTS = {
    "DeepSpeed stage 3": Contestant("deepspeed", 3),
    STAGE_3: Contestant("zerofit", 3),
    "zerofit stage 3, expert size 2": Contestant("zerofit", 3, 2),
    EXPERT_PARALLEL: Contestant("zerofit", 3, 4),
    "DeepSpeed stage 2, AutoEP size 4": Contestant("deepspeed", 2, 4),
    "zerofit stage 2, expert size 4": Contestant("zerofit", 2, 4),
}


def build_model() -> nn.Module:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    attention = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}
    experts = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 96, "norm_topk_prob": True}
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "num_hidden_layers": 4}
    model: nn.Module = Qwen3MoeForCausalLM(Qwen3MoeConfig(use_cache=False, **sizes, **attention, **experts))
    return model


def measure_on_a_rank() -> None:
    job, device = join_job()
    each, model = CONTESTANTS[job["name"]], build_model()

    def with_labels(_model: nn.Module, args: tuple[Tensor, ...], _kwargs: Any) -> tuple[Any, Any]:
        return args[:1], {"labels": args[1]}

    model.register_forward_pre_hook(with_labels, with_kwargs=True)
    model.register_forward_hook(lambda _model, _args, output: output.loss)
    options = {"stage": each.stage, "config": each.sections, "communication": {"shared_memory": False}}
    step, seconds, marks = LIBRARIES[each.library](model, options, device), [], [sent_so_far()]
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(WARM_UP + job["steps"]):
        tokens, start = (
            torch.randint(VOCABULARY, (job["tokens"] // LENGTH, LENGTH), generator=generator),
            time.perf_counter(),
        )
        loss = step(tokens, tokens)
        marks.append(sent_so_far())
        seconds.append(time.perf_counter() - start)
    finish_job(
        job, {"seconds": seconds[WARM_UP:], "sent": (marks[-1] - marks[WARM_UP]) / job["steps"], "loss": loss.item()}
    )


def measure(name: str, tokens: int, steps: int, gbit: int | None) -> dict[str, Any]:
    job = {"name": name, "tokens": tokens, "steps": steps, "ranks": RANKS, "device": "cpu"}
    return run_job("experts.py", job, {"GLOO_SOCKET_IFNAME": "lo"}, under=behind_a_link(gbit))


def planned(name: str, tokens: int) -> int:
    """For all ranks."""
    from zerofit.config import load_config
    from zerofit.planner.rows import Scenario
    from zerofit.planner.table import make_table

    each, micro = CONTESTANTS[name], tokens // LENGTH
    config = load_config(engine_config() | each.sections | {"train_micro_batch_size_per_gpu": micro})
    rows = make_table(Scenario(f"{__file__}:build_model", RANKS, 2**40, None, (LENGTH,), True, config)).rows
    row = next(row for row in rows if (row.stage, row.micro_batch) == (each.stage, micro))
    return RANKS * (row.traffic_per_step["network"] + row.sent_in_tensor_group)


def beside_plan(name: str, tokens: int, sent: float) -> tuple[str, str]:
    plan = planned(name, tokens) if CONTESTANTS[name].library == "zerofit" else None
    return f"{sent / MIB:,.0f}", f"{plan / MIB:,.0f} ({plan / sent - 1:+.1%})" if plan else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gbit", type=int, default=2, help="for all ranks together")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in CONTESTANTS}
    for _ in range(options.rounds):
        for name in CONTESTANTS:
            runs[name].append(measure(name, LENGTH, 4, options.gbit))
    seconds = {name: [each for run in its for each in run["seconds"]] for name, its in runs.items()}
    rows = []
    for name, (run, *_) in runs.items():
        ratio = statistics.median(seconds[name]) / statistics.median(seconds[EXPERT_PARALLEL])
        rows.append(
            (
                name,
                with_spread(seconds[name]),
                f"{ratio:.1f}",
                *beside_plan(name, LENGTH, run["sent"]),
                f"{run['loss']:.4f}",
            )
        )
    race = table(("", "step, s", "ratio", "sent, MiB", "planned, MiB", "last loss"), rows)

    by_tokens = []
    for tokens in (4 * LENGTH, 16 * LENGTH):
        cells = (
            beside_plan(name, tokens, measure(name, tokens, 1, None)["sent"]) for name in (STAGE_3, EXPERT_PARALLEL)
        )
        by_tokens.append((f"{tokens:,}", *(cell for pair in cells for cell in pair)))
    header = ("tokens on a rank", "stage 3, MiB", "planned", "expert size 4, MiB", "planned")
    publish(options.output, "experts.md", f"{race}\n\n{table(header, by_tokens)}")


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
