"""QLoRA at stage 3 on a Llama of 1B parameters, beside DeepSpeed: each rank's share of the base, the peak while
loading, the time of a step, and how close `zerofit plan` comes."""

import argparse
import gc
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import MIB, Peak, finish_job, join_job, publish, run_job, synchronize, table

from zerofit import torch_internals
from zerofit.device import release_free_heap

LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
CONTESTANTS = ("DeepSpeed", "zerofit, from_pretrained", "zerofit, weights=")
LORA_RANK, STEPS = 16, 4
_STATE = ("weights", "master", "gradients", "optimizer", "pool")


def config_for(contestant: str) -> dict[str, Any]:
    config: dict[str, Any] = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    if contestant == "DeepSpeed":
        config["zero_optimization"] |= {"reduce_bucket_size": 10**7, "stage3_prefetch_bucket_size": 10**7}
        return config | {"zero_allow_untested_optimizer": True}
    return config | {"communication": {"shared_memory": False}}  # as on GPUs, where no rank sees another's shard


def used_bytes(device: torch.device) -> int:
    """On the CPU, anonymous memory: the pages of a mapped file belong to the page cache."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return 1024 * int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_from_now(device: torch.device) -> Peak:
    return Peak(device, lambda: used_bytes(device), 0.002)


def live_bytes() -> int:
    """Of all tensors, by their storages, whatever either library reports."""
    with torch_internals.unguarded():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor) and not each.is_meta]
        storages = [each.untyped_storage() for each in tensors if torch_internals.is_plain(each)]
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def start(job: dict[str, Any]) -> Any:
    import peft
    import transformers
    from bitsandbytes.optim import AdamW8bit

    name, config = job["contestant"], config_for(job["contestant"])
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_quant_storage=torch.bfloat16 if name == "DeepSpeed" else torch.uint8,  # that of its other weights
    )

    def adapted(model: Any) -> Any:
        lora = peft.LoraConfig(r=LORA_RANK, target_modules="all-linear")
        model.gradient_checkpointing_enable({"use_reentrant": True})
        model.enable_input_require_grads()
        return peft.get_peft_model(model, lora, autocast_adapter_dtype=False).train()

    if name.endswith("weights="):
        import zerofit

        shape = transformers.AutoConfig.from_pretrained(job["folder"])
        shape.quantization_config = four_bits
        with torch.device("meta"):
            model = adapted(transformers.AutoModelForCausalLM.from_config(shape))
        return zerofit.initialize(model, config, optimizer=AdamW8bit, weights=job["folder"])
    import deepspeed

    job["kept"] = transformers.integrations.HfDeepSpeedConfig(config)
    model = adapted(transformers.AutoModelForCausalLM.from_pretrained(job["folder"], quantization_config=four_bits))
    optimizer = AdamW8bit([weight for weight in model.parameters() if weight.requires_grad])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def base_bytes(engine: Any, contestant: str) -> int:
    """What this rank keeps of the frozen weights, their scales and their tables."""
    frozen = [weight for weight in engine.module.parameters() if not weight.requires_grad]
    states = [weight.quant_state for weight in frozen if hasattr(weight, "quant_state")]
    tables = sum(state.code.nbytes + state.state2.code.nbytes for state in states)
    if contestant == "DeepSpeed":
        scales = sum(state.absmax.nbytes + state.state2.absmax.nbytes for state in states)
        return int(sum(weight.ds_tensor.nbytes for weight in frozen) + scales + tables)
    from zerofit.compat.comm import held_world
    from zerofit.zero.registry import Registry

    (model,) = Registry.of(held_world()).models.values()
    return int(sum(flat.weights.store.nbytes for flat in model.table.flats if not flat.plan.trainable) + tables)


def measure_on_a_rank() -> None:
    if "from_pretrained" in json.loads(sys.argv[1])["contestant"]:
        import zerofit.compat

        zerofit.compat.install()
    job, device = join_job()
    import bitsandbytes  # noqa: F401
    import peft  # noqa: F401
    from transformers import LlamaForCausalLM  # noqa: F401

    __import__("deepspeed" if job["contestant"] == "DeepSpeed" else "zerofit.api")
    before, peak, began = used_bytes(device), peak_from_now(device), time.perf_counter()
    engine = start(job)
    measured = {"loading": peak.stop() - before, "loading seconds": time.perf_counter() - began}
    torch.manual_seed(dist.get_rank())
    tokens, seconds, losses = torch.randint(1000, (1, job["tokens"])).to(device), [], []
    for step in range(STEPS + 1):
        if step == STEPS:  # its sampler would slow the others
            peak = peak_from_now(device)
        dist.barrier()
        began = time.perf_counter()
        loss = engine(input_ids=tokens, labels=tokens, use_cache=False).loss
        engine.backward(loss)
        engine.step()
        synchronize(device)
        seconds.append(time.perf_counter() - began)
        losses.append(loss.item())
    measured["stepping"] = peak.stop() - before
    del loss
    gc.collect()
    release_free_heap()
    measured |= {
        "steady": used_bytes(device) - before,
        "live": live_bytes(),
        "base": base_bytes(engine, job["contestant"]),
    }
    measured |= {"above": measured["loading"] - measured["steady"], "step": statistics.median(seconds[1:-1])}
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, measured)
    finish_job(job, {key: max(rank[key] for rank in ranks) for key in measured} | {"losses": losses})


def write_model(folder: Path, layers: int) -> int:
    """Llama 3.2's 1B shape, with random weights. Gives the bytes of a block in 16 bits."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    config = LlamaConfig(**LLAMA_1B, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True)
    (model := AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)).save_pretrained(folder)
    return sum(weight.nbytes for weight in model.model.layers[0].parameters())


def planned_bytes(folder: Path, ranks: int, options: argparse.Namespace) -> int:
    (config := folder / "plan.json").write_text(json.dumps(config_for("") | {"optimizer": {"type": "AdamW8bit"}}))
    flags = f"--world-size {ranks} --device-memory 80GiB --seq-len {options.tokens} --quantize nf4 --json"
    flags += f" --lora-rank {LORA_RANK} --backend {'gloo' if options.device == 'cpu' else 'nccl'}"
    command = [sys.executable, "-m", "zerofit", "plan", "--model", str(folder), "--config", str(config), *flags.split()]
    rows = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["rows"]
    device = next(row["device"] for row in rows if row["stage"] == 3)
    return sum(device.get(kind, 0) for kind in _STATE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="for each rank")
    parser.add_argument("--only", nargs="+", default=CONTESTANTS, choices=CONTESTANTS)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options, rows, whole = parser.parse_args(), [], 0
    with tempfile.TemporaryDirectory() as name:
        block = write_model(folder := Path(name), options.layers)
        for ranks in options.ranks:
            planned = planned_bytes(folder, ranks, options)
            for contestant in options.only:
                job = {"contestant": contestant, "folder": name, "ranks": ranks, "device": options.device}
                found = run_job("qlora.py", job | {"tokens": options.tokens}, {})
                whole = whole or found["base"] * ranks
                sizes = (f"{found[key] / MIB:,.0f}" for key in ("base", "loading", "stepping", "steady", "live"))
                plan = "" if contestant == "DeepSpeed" else f"{planned / found['live'] - 1:+.1%}"
                rest = f"{found['above'] / block:+.1f}", plan, f"{found['loading seconds']:.0f}", f"{found['step']:.1f}"
                losses = f"{found['losses'][0]:.3f}, {found['losses'][-1]:.3f}"
                rows.append((ranks, contestant, f"{found['base'] * ranks / whole:.3f}", *sizes, *rest, losses))
                print(*rows[-1], sep=" | ", flush=True)
    header = "ranks|library|share x ranks|base, MiB|peak while loading|peak in a step|steady state|live tensors|"
    header += "peak over steady, blocks|plan against live|loading, s|step, s|first and last loss"
    publish(options.output, "qlora.md", f"{table(header.split('|'), rows)}\n\nA 16-bit block is {block / MIB:.0f} MiB.")


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
