"""A Hugging Face Trainer script, with no word of zerofit in it. It takes all of Trainer's flags.

zerofit launch --as-deepspeed --num-procs 2 examples/deepspeed_trainer.py --deepspeed examples/deepspeed_trainer.json \
    --output_dir out --max_steps 20 --per_device_train_batch_size 2 --use_cpu
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deepspeed
import torch
import transformers
from corpus import read_text, windows


@dataclass
class Task:
    model: str = "distilbert/distilgpt2"
    text: str | None = None
    context: int = 64


class PrintSteps(transformers.TrainerCallback):
    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_log(self, _args: Any, state: Any, _control: Any, logs: dict[str, float], **_: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            line = {"step": state.global_step, "loss": logs["loss"], "lr": logs["learning_rate"]}
            print(json.dumps(line | {"seconds": time.perf_counter() - self.began}))


def main() -> None:
    task, arguments = transformers.HfArgumentParser(
        (Task, transformers.TrainingArguments)
    ).parse_args_into_dataclasses()
    deepspeed.init_distributed()  # DeepSpeed itself needs this on CPUs; on GPUs Trainer calls it
    text = read_text(Path(task.text) if task.text else None)[:500_000]
    tokens = transformers.AutoTokenizer.from_pretrained(task.model)(text, verbose=False)["input_ids"]
    dataset = [{"input_ids": ids, "labels": ids} for ids in windows(torch.tensor(tokens), task.context).tensors[0]]
    model = transformers.AutoModelForCausalLM.from_pretrained(task.model)
    trainer = transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[PrintSteps()])
    trainer.train(arguments.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
