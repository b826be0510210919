"""Ordinary training scripts for the autotuner's benchmark, on random data.

zerofit autotune -n 2 --memory-limit 1GiB benchmarks/tuning_workloads.py gpt
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import zerofit

STEPS = 300
OVER_THE_NETWORK = {"communication": {"shared_memory": False}}


class Workload(NamedTuple):
    model: nn.Module
    sample: Callable[[int], tuple[Tensor, ...]]
    loss: Callable[..., Tensor]
    config: dict[str, Any]


def gpt() -> Workload:
    sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
    from gpt import GPT

    model = GPT(vocabulary=4096, context=16, width=512, layers=10, heads=8)
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": 1}}
    return Workload(model, lambda count: (torch.randint(4096, (count, 16)),), lambda engine, x: engine(x, x), config)


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 + (after > before)
        first, second = nn.Conv2d(before, after, 3, stride, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.path = nn.Sequential(first, nn.GroupNorm(8, after), nn.GELU(), second, nn.GroupNorm(8, after))
        self.shortcut = nn.Conv2d(before, after, 1, stride) if after > before else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return F.gelu(self.path(x) + self.shortcut(x))


class ConvNet(nn.Module):
    def __init__(self, widths: list[int]) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, widths[0], 3, 1, 1), nn.Linear(widths[-1], 100)
        self.blocks = nn.ModuleList(map(Residual, widths, widths[1:]))

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(x.mean((2, 3)))
        return logits


def convnet() -> Workload:
    return Workload(
        ConvNet([8, 8, 8, 8, 16, 16, 32, 32, 64]),
        lambda count: (torch.randn(count, 3, 96, 96), torch.randint(100, (count,))),
        lambda engine, images, labels: F.cross_entropy(engine(images), labels),
        {"train_batch_size": 32, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}},
    )


def lora() -> Workload:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 8, "num_attention_heads": 4}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=4096, use_cache=False, **sizes))
    return Workload(
        get_peft_model(llama, LoraConfig(r=8, target_modules=["q_proj", "v_proj"])),
        lambda count: (torch.randint(4096, (count, 128)),),
        lambda engine, tokens: engine(input_ids=tokens, labels=tokens).loss,
        {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}},
    )


def _language_model(model: nn.Module, vocabulary: int, tokens: int, config: dict[str, Any]) -> Workload:
    def sample(count: int) -> tuple[Tensor, ...]:
        return (torch.randint(vocabulary, (count, tokens)),)

    return Workload(model, sample, lambda engine, ids: engine(input_ids=ids, labels=ids).loss, config)


def long() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 4, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=8192, use_cache=False, **sizes))
    config = {"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    return _language_model(llama, 8192, 4096, config)


def mixture() -> Workload:
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 384}
    model = Qwen3MoeForCausalLM(Qwen3MoeConfig(vocab_size=2048, use_cache=False, **sizes, **experts))
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    return _language_model(model, 2048, 128, config | OVER_THE_NETWORK)


def link() -> Workload:
    """For a slow one."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 6, "num_attention_heads": 6}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=1024, use_cache=False, **sizes))
    config = {"train_batch_size": 16, "train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 2}}
    return _language_model(llama, 1024, 64, config | OVER_THE_NETWORK)


WORKLOADS = {each.__name__: each for each in (gpt, convnet, lora, long, mixture, link)}
OPTIMIZER = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}}


def main() -> None:
    torch.manual_seed(0)
    model, sample, loss, config = WORKLOADS[sys.argv[1]]()
    dataset = TensorDataset(*sample(8 * config["train_batch_size"]))
    engine = zerofit.initialize(model, config | OPTIMIZER)
    share = engine.train_batch_size() // engine.data_parallel_size
    loader = engine.dataloader(dataset, batch_size=share)
    while engine.global_steps < STEPS:
        for batch in loader:
            engine.train_batch(batch, lambda engine, micro_batch: loss(engine, *micro_batch))


if __name__ == "__main__":
    main()
