"""One job for each tool: its command, and what it leaves behind. benchmarks/tools.py runs the same ones."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import torch

SCRIPTS = Path(__file__).parent / "scripts"
ENVIRONMENT = Path(sys.prefix)
RANKS = 2
COMMON = f"""--per_device_train_batch_size 2 --per_device_eval_batch_size 2 --gradient_accumulation_steps 2
    --learning_rate 1e-3 --adam_epsilon 1e-4 --logging_steps 1 --report_to none --disable_tqdm true --bf16 false
    --fp16 false --use_cpu {not torch.cuda.is_available()}""".split()


@dataclass(frozen=True)
class Tool:
    package: str
    program: str
    """A script in this folder, or an installed command."""
    arguments: str
    lora: str | None = "--lora"
    """The flags for it. None for a job that has an adapter in any case."""
    full: str = ""
    environment: Path = ENVIRONMENT

    @property
    def is_script(self):
        return self.program.endswith(".py")

    def flags(self, material, output, stage, lora, extra):
        """Without a `stage` it runs under DDP."""
        own = [word.format(material=material) for word in self.arguments.split()]
        config = ["--deepspeed", material / f"stage{stage}.json"] if stage else []
        method = (self.lora if lora and self.lora else self.full).split()
        return list(map(str, [*own, *method, *COMMON, "--output_dir", output, *config, *extra]))

    def run(self, flags, *, as_deepspeed, **variables):
        """As a user would. Gives what it printed."""
        programs = self.environment / "bin"
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = str(unused.getsockname()[1])
        torchrun = ["torchrun", f"--nproc-per-node={RANKS}", f"--master-port={port}", str(SCRIPTS / self.program)]
        command = [
            *["zerofit", "as-deepspeed"] * as_deepspeed,
            *(torchrun if self.is_script else [self.program]),
            *flags,
        ]
        variables |= {"NPROC_PER_NODE": str(RANKS), "FORCE_TORCHRUN": "1", "MASTER_PORT": port, "OMP_NUM_THREADS": "1"}
        variables |= {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
        ran = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=280)
        printed = ran.stdout + ran.stderr
        if ran.returncode or "no process on this host called deepspeed.initialize" in printed:
            raise RuntimeError(f"{' '.join(command)}\n{ran.stdout[-3000:]}\n{ran.stderr[-12000:]}")
        return printed


def history_in(output):
    if (state := output / "trainer_state.json").exists():
        return json.loads(state.read_text())["log_history"]
    return json.loads((output / "logging.jsonl").read_text().splitlines()[-1])["log_history"]  # ms-swift's


def losses_in(output):
    rows = history_in(output)
    return {f"{name} {row['step']}": row[name] for row in rows for name in ("loss", "eval_loss") if name in row}


def _llamafactory(stage):
    return Tool(
        "llamafactory",
        "llamafactory-cli",
        f"""train --stage {stage} --do_train true --model_name_or_path {{material}}/model --template default
        --dataset_dir {{material}} --dataset {stage} --eval_dataset {stage}-eval --overwrite_output_dir true
        --cache_dir {{material}}/cache --ddp_find_unused_parameters false""",
        lora="--finetuning_type lora --lora_rank 16",
        full="--finetuning_type full",
        environment=ENVIRONMENT / "llamafactory",
    )


def _swift(command, kind):
    return Tool(
        "ms-swift",
        "swift",
        f"""{command} --model {{material}}/model --model_type llama --template default --torch_dtype float32
        --dataset {{material}}/swift-{kind}.jsonl --val_dataset {{material}}/swift-{kind}-eval.jsonl
        --add_version false --check_model false --use_hf true --dataloader_num_workers 0 --ddp_backend gloo""",
        lora="--tuner_type lora --lora_rank 16 --lora_dropout 0",
        full="--tuner_type full",
        environment=ENVIRONMENT / "swift",
    )


TOOLS = {
    **{
        f"TRL {kind}": Tool("trl", "with_trainer.py", f"{kind} {{material}}")
        for kind in ("SFT", "DPO", "GRPO", "RLOO", "KTO", "Reward", "Distillation")
    },
    "Lightning": Tool("lightning", "with_lightning.py", "{material}"),
    "LLaMA-Factory SFT": _llamafactory("sft"),
    "LLaMA-Factory DPO": _llamafactory("dpo"),
    "ms-swift SFT": _swift("sft", "sft"),
    "ms-swift DPO": _swift("rlhf --rlhf_type dpo", "dpo"),
    "sentence-transformers": Tool("sentence-transformers", "with_trainer.py", "embeddings {material}"),
    "PEFT prompt tuning": Tool("peft", "with_trainer.py", "prompt {material}", lora=None),
    "PEFT AdaLoRA": Tool("peft", "with_trainer.py", "AdaLoRA {material}", lora=None),
}
