"""Teach a chat model to answer sums with the number alone: SFT, then DPO, then GRPO, with TRL at stage 3.

zerofit as-deepspeed torchrun --nproc-per-node 2 examples/trl_post_training.py --output out

Each phase starts from the export of the one before, and plain transformers generates from the last.
"""

import argparse
import gc
import random
from pathlib import Path
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

CONFIG = Path(__file__).with_name("deepspeed_trainer.json")
QUESTIONS = [(3, 4), (21, 17), (8, 35)]


def question(a: int, b: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is {a} + {b}?"}]


def answer(text: object) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": str(text)}]


def sums(count: int) -> Dataset:
    draw = random.Random(0)
    pairs = [pair for _ in range(count) if (pair := (draw.randrange(50), draw.randrange(50))) not in QUESTIONS]
    return Dataset.from_list(
        [
            {"prompt": question(a, b), "chosen": answer(a + b), "rejected": answer(f"It is {a + b + 1}.")}
            for a, b in pairs
        ]
    )


def is_right(completions: list[Any], chosen: list[Any], **_: Any) -> list[float]:
    return [float(given == wanted) for given, wanted in zip(completions, chosen, strict=True)]


def trainer_for(phase: str, model: str, output: Path, steps: int) -> Any:
    data, on_gpu = sums(16 * steps), torch.cuda.is_available()
    shared = {
        "output_dir": output,
        "deepspeed": str(CONFIG),
        "max_steps": steps,
        "per_device_train_batch_size": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": not on_gpu,
        "bf16": on_gpu,
    }
    if phase == "sft":
        data = data.rename_column("chosen", "completion").remove_columns("rejected")
        return trl.SFTTrainer(model, args=trl.SFTConfig(learning_rate=5e-5, **shared), train_dataset=data)
    if phase == "dpo":
        return trl.DPOTrainer(model, args=trl.DPOConfig(learning_rate=1e-6, **shared), train_dataset=data)
    arguments = trl.GRPOConfig(learning_rate=1e-6, num_generations=4, max_completion_length=6, **shared)
    return trl.GRPOTrainer(model, reward_funcs=is_right, args=arguments, train_dataset=data)


def train(phase: str, model: str, output: Path, steps: int) -> None:
    trainer = trainer_for(phase, model, output, steps)
    trainer.train()
    trainer.model_wrapped.export(output)  # a block at a time, where trainer.save_model() gathers all on rank 0
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(output)
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.free_memory()


def show_answers(model: str) -> None:
    generate = transformers.pipeline("text-generation", model)
    for a, b in QUESTIONS:
        reply = generate(question(a, b), max_new_tokens=16, do_sample=False)[0]["generated_text"][-1]["content"]
        print(f"{model}: {a} + {b} -> {reply!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the three exports")
    parser.add_argument("--steps", type=int, default=8, help="in each phase")
    options = parser.parse_args()
    model = options.model
    for phase in ("sft", "dpo", "grpo"):
        train(phase, model, options.output / phase, options.steps)
        gc.collect()
        model = str(options.output / phase)
    unset_hf_deepspeed_config()  # or from_pretrained would go on building models in shards
    if torch.distributed.get_rank() == 0:
        show_answers(options.model)
        show_answers(model)


if __name__ == "__main__":
    main()
