"""Teach a chat model to answer sums with the number alone, by QLoRA: TRL trains adapters on a 4-bit base at stage 3.

zerofit as-deepspeed torchrun --nproc-per-node 2 examples/trl_qlora.py --output out --stop-at 10
zerofit as-deepspeed torchrun --nproc-per-node 1 examples/trl_qlora.py --output out

The second command resumes on another number of ranks, and exports the adapter and a merged 16-bit model.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
import trl
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.trainer_utils import get_last_checkpoint
from trl_post_training import CONFIG, show_answers, sums

BATCH = 12


class StopAt(transformers.TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self._step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._step:
            control.should_save = control.should_training_stop = True


def trainer_for(options: argparse.Namespace) -> Any:
    on_gpu = torch.cuda.is_available()
    # The arguments come first, so that from_pretrained knows of stage 3, and shards each weight as it reads it.
    arguments = trl.SFTConfig(
        output_dir=options.output,
        deepspeed=str(CONFIG),
        optim="adamw_bnb_8bit",
        learning_rate=3e-4,
        max_steps=options.steps,
        logging_steps=1,
        disable_tqdm=True,
        use_cpu=not on_gpu,
        bf16=on_gpu,
        per_device_train_batch_size=max(BATCH // int(os.environ.get("WORLD_SIZE", 1)), 1),
    )
    dtype = torch.bfloat16 if on_gpu else torch.float32
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, quantization_config=four_bits, dtype=dtype)
    return trl.SFTTrainer(
        model,
        args=arguments,
        train_dataset=sums(2 * BATCH * options.steps).rename_column("chosen", "completion").remove_columns("rejected"),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[StopAt(options.stop_at)],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--output", type=Path, required=True, help="a folder for the checkpoints and the exports")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    options = parser.parse_args()
    trainer = trainer_for(options)
    trainer.train(resume_from_checkpoint=get_last_checkpoint(options.output) if options.output.is_dir() else None)
    engine = trainer.model_wrapped
    if trainer.is_world_process_zero():
        print(engine.memory_report())
    if trainer.state.global_step < options.steps:
        return
    engine.export(options.output / "adapter", exclude_frozen_parameters=True)
    engine.export(merged := options.output / "merged", dtype=torch.bfloat16, merge_adapters=True)
    unset_hf_deepspeed_config()  # or from_pretrained would go on building models in shards
    if trainer.is_world_process_zero():
        trainer.processing_class.save_pretrained(merged)
        show_answers(options.model)
        show_answers(str(merged))


if __name__ == "__main__":
    main()
