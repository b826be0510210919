"""The CPU time that the main thread needs to issue a step. Beside a GPU, no step can be shorter.

The model is a Llama of 32 layers in bf16, so narrow that its arithmetic takes no time. In each job it takes turns with
a copy in plain PyTorch, which runs forward and backward alone, since a machine's speed changes from job to job.
"""

import argparse
import os
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from contestant import LIBRARIES, Step, floor
from measuring import finish_job, join_job, publish, run_job, table, with_spread
from torch import Tensor, nn

LAYERS, WIDTH, VOCABULARY = 32, 32, 64
TURNS, STEPS_IN_A_TURN = 6, 3
BF16 = {"config": {"bf16": {"enabled": True}}}
OURS = {"communication": {"shared_memory": False}} | BF16


class Contestant(NamedTuple):
    library: str
    options: dict[str, Any]
    ranks: int = 2


CONTESTANTS = {
    "plain PyTorch with stage 3's bare exchanges": Contestant("exchanges", {}),
    "FSDP2": Contestant("fsdp2", {"bf16": True}),
    "DeepSpeed stage 3": Contestant(
        "deepspeed", {"stage": 3, "zero": {"stage3_param_persistence_threshold": 0}} | BF16
    ),
    "zerofit stage 1": Contestant("zerofit", {"stage": 1} | OURS),
    "zerofit stage 3": Contestant("zerofit", {"stage": 3} | OURS),
    "zerofit stage 3, `unsharded_units` 32": Contestant(
        "zerofit", {"stage": 3, "zero": {"unsharded_units": 32}} | OURS
    ),
    "zerofit stage 3, one rank": Contestant("zerofit", {"stage": 3} | OURS, ranks=1),
}


class NarrowLlama(nn.Module):
    def __init__(self, *, lora: bool) -> None:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoConfig, AutoModelForCausalLM

        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2, "vocab_size": VOCABULARY}
        config = AutoConfig.for_model("llama", num_hidden_layers=LAYERS, use_cache=False, **sizes)
        llama: Any = AutoModelForCausalLM.from_config(config)
        self.blocks = list(llama.model.layers)
        self.llama = get_peft_model(llama, LoraConfig(r=2, target_modules="all-linear")) if lora else llama

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = self.llama(tokens, labels=targets).loss
        return loss


def exchanges(model: Any, options: dict[str, Any], device: torch.device) -> Step:
    """What gloo alone costs: for each block, its weights are exchanged twice and its gradients once, and are dropped.
    Frozen and trainable weights travel apart."""
    under_way: list[Any] = []

    def exchange(shards: list[Tensor]) -> None:
        while under_way:
            under_way.pop().wait()
        group: Any = dist.group.WORLD
        for sent, received in shards:
            under_way.extend(
                [group.recv([received], 1 - dist.get_rank(), 0), group.send([sent], 1 - dist.get_rank(), 0)]
            )

    def before_backward(_gradients: Any) -> None:
        exchange([*weights, weights[-1]])

    def after_forward(_block: nn.Module, _inputs: Any, output: Any) -> None:
        exchange(weights)
        output.grad_fn.register_prehook(before_backward)

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss = plain_step(tokens, targets)
        exchange([])
        return loss

    sizes = (sum(p.numel() for p in model.blocks[0].parameters() if p.requires_grad == kind) for kind in (False, True))
    weights = [torch.zeros(2, size // 2, dtype=torch.bfloat16) for size in sizes if size]
    for block in model.blocks:
        block.register_forward_hook(after_forward)
    plain_step = floor(model.bfloat16(), options, device)
    return step


def milliseconds(step: Step) -> float:
    """The first step is left out, since the other model has had the caches."""
    tokens, seconds = torch.randint(VOCABULARY, (1, 4)), []
    dist.barrier()
    for _ in range(1 + STEPS_IN_A_TURN):
        start = time.thread_time()
        step(tokens, tokens)
        seconds.append(time.thread_time() - start)
    return 1000 * statistics.median(seconds[1:])


def measure_on_a_rank() -> None:
    job, device = join_job()
    model, copy = NarrowLlama(lora=job["lora"]), NarrowLlama(lora=job["lora"]).bfloat16()
    plain_step, linear = floor(copy, {}, device), nn.functional.linear
    own_step = (LIBRARIES | {"exchanges": exchanges})[job["library"]](model, job["options"], device)
    turns = []
    for _ in range(1 + TURNS):
        own = milliseconds(own_step)
        # The copy would be slowed by DeepSpeed's own `linear`, and by the function mode that follows a step at stage 1.
        with mock.patch.object(nn.functional, "linear", linear), torch._C.DisableTorchFunction():
            turns.append([own, milliseconds(plain_step)])
    finish_job(job, {"turns": turns[1:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    turns: dict[tuple[str, bool], list[list[float]]] = {
        (name, lora): [] for name in CONTESTANTS for lora in (False, True)
    }
    for _ in range(options.rounds):
        for name, lora in turns:
            job = CONTESTANTS[name]._asdict() | {"device": "cpu", "lora": lora}
            turns[name, lora] += run_job("host_time.py", job, {})["turns"]

    def cells(name: str, lora: bool) -> tuple[str, str]:
        own, plain = map(statistics.median, zip(*turns[name, lora], strict=True))
        return f"{own:.0f}, {plain:.0f}", with_spread([own / plain for own, plain in turns[name, lora]])

    rows = [(name, *cells(name, False), *cells(name, True)) for name in CONTESTANTS]
    header = "", "its ms, and plain PyTorch's", "ratio", "with LoRA", "ratio"
    publish(options.output, "host-time.md", table(header, rows))


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
