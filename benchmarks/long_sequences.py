"""Memory for each further token, and step time, for each setting that saves activations. fp32, stage 3, on the CPU.

The models are Llamas with the 8B's proportions. Memory is the slope of a rank's resident peak between two lengths,
beside what `zerofit plan` predicts. Attention takes most of the narrow model's time, so a wider one is timed too.
"""

import argparse
import contextlib
import ctypes
import functools
import io
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from contestant import engine_config
from measuring import finish_job, join_job, publish, run_job, table
from torch import Tensor

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
NARROW = dict(zip(SIZES, (128, 448, 32, 4, 2), strict=True), vocab_size=4008)
WIDE = dict(zip(SIZES, (512, 1792, 8, 4, 2), strict=True), vocab_size=4008)
TIMED_TOKENS = 4096
_MMAP_THRESHOLD = -3


class Setting(NamedTuple):
    library: str = "zerofit"
    tiling: bool = True
    section: dict[str, Any] | None = None
    """Of activation_checkpointing."""
    ranks: int = 1


SETTINGS = {
    "DeepSpeed, all blocks recomputed": Setting("deepspeed", tiling=False),
    "DeepSpeed, its tiled loss and MLP patched in": Setting("deepspeed"),
    "zerofit, all blocks recomputed": Setting(tiling=False),
    "`tiling`": Setting(),
    "`tiling`, `keep` attention": Setting(section={"keep": "attention"}),
    "`tiling`, `offload` to disk": Setting(section={"offload": {"device": "nvme", "nvme_path": tempfile.gettempdir()}}),
    "`tiling`, `sequence_parallel_size` 2": Setting(ranks=2),
}


def llama_config(shape: dict[str, int]) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(**shape, use_cache=False, architectures=["LlamaForCausalLM"])


def config_of(setting: Setting) -> dict[str, Any]:
    return engine_config(stage=3) | {
        "communication": {"shared_memory": False},
        "activation_checkpointing": {"enabled": True, **(setting.section or {})},
        "tiling": setting.tiling,
        "sequence_parallel_size": setting.ranks,
    }


def patch_in_tiles(model: Any) -> None:
    """With tiles as long as zerofit's."""
    from deepspeed.runtime.sequence_parallel import ulysses_sp

    from zerofit.tiling import sizes

    def mlp(module: Any, hidden: Tensor) -> Any:
        tiles = -(-hidden.shape[1] // sizes.of_mlp(hidden.shape[-1]))
        return ulysses_sp.TiledMLP.apply(type(module).forward, module, hidden, tiles, list(module.parameters()))

    def loss_of_tile(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(head(hidden).float(), targets, reduction="sum")

    def forward(tokens: Tensor, labels: Tensor) -> dict[str, Tensor]:
        head, hidden, targets = model.lm_head, model.model(tokens)[0], F.pad(labels[:, 1:], (0, 1), value=-100)
        tiles = -(-tokens.shape[1] // sizes.of_loss(head.in_features, head.out_features))
        arguments = head, hidden, targets, None, tiles, [head.weight], "sum"
        return {"loss": ulysses_sp.TiledFusedLogitsLoss.apply(loss_of_tile, *arguments) / (tokens.numel() - 1)}

    for layer in model.model.layers:
        layer.mlp.forward = functools.partial(mlp, layer.mlp)
    model.forward = forward


def start(setting: Setting, shape: dict[str, int]) -> Any:
    from transformers import LlamaForCausalLM

    torch.manual_seed(0)
    model = LlamaForCausalLM(llama_config(shape))
    if setting.library == "zerofit":
        import zerofit

        return zerofit.initialize(model, config_of(setting))
    import deepspeed

    model.gradient_checkpointing_enable()
    if setting.tiling:
        patch_in_tiles(model)
    config = engine_config(stage=3, reduce_bucket_size=10**6)
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def measure_on_a_rank() -> None:
    job, _ = join_job()
    if job["memory"]:  # each tensor then has a mapping of its own, and leaves no hole in the heap
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 1 << 16)
    engine, peaks, seconds = start(Setting(*job["setting"]), job["shape"]), [], []
    for length in (64, *job["lengths"]):
        tokens = torch.randint(job["shape"]["vocab_size"], (1, length))
        Path("/proc/self/clear_refs").write_text("5")
        dist.barrier()
        began = time.perf_counter()
        engine.backward(engine(tokens, labels=tokens)["loss"])
        engine.step()
        seconds.append(time.perf_counter() - began)
        peaks.append(1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]))
    finish_job(job, {"peaks": peaks[1:], "seconds": seconds[-1]})


def run(setting: Setting, shape: dict[str, int], lengths: list[int], *, memory: bool) -> dict[str, Any]:
    job = {"device": "cpu", "ranks": setting.ranks, "setting": setting, "shape": shape}
    return run_job("long_sequences.py", job | {"lengths": lengths, "memory": memory}, {})


def planned(setting: Setting, length: int) -> int:
    from zerofit.cli.main import main as zerofit

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        llama_config(NARROW).save_pretrained(folder)
        (config := Path(folder, "zerofit.json")).write_text(json.dumps(config_of(setting)))
        flags = f"--world-size={setting.ranks}", f"--seq-len={length}", "--device-memory=80GiB", "--json"
        zerofit(["plan", "--model", folder, "--config", str(config), *flags])
    rows = json.loads(printed.getvalue())["rows"]
    return int(next(row for row in rows if row["stage"] == 3 and row["recomputation"])["device"]["activations"])


def memory_cells(setting: Setting, lengths: list[int]) -> list[str]:
    def slope(counts: list[int]) -> str:
        return f"{(counts[1] - counts[0]) / (lengths[1] - lengths[0]) / 1024:.1f}"

    predicted = slope([planned(setting, length) for length in lengths]) if setting.library == "zerofit" else ""
    return [slope(run(setting, NARROW, lengths, memory=True)["peaks"]), predicted]


def time_cells(names: list[str], shape: dict[str, int], rounds: int) -> dict[str, str]:
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            seconds[name].append(run(SETTINGS[name], shape, [TIMED_TOKENS] * 2, memory=False)["seconds"])
    return {name: f"{statistics.median(its):.2f} ({min(its):.2f}-{max(its):.2f})" for name, its in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs=2, default=[2048, 4096], help="for the memory")
    parser.add_argument("--rounds", type=int, default=3, help="for the times; 0 leaves them out")
    parser.add_argument("--only", default="", help="the settings whose names have this text")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    names = [name for name in SETTINGS if options.only in name]
    times = [time_cells(names, shape, options.rounds) for shape in (NARROW, WIDE) if options.rounds]
    rows = [(name, *memory_cells(SETTINGS[name], options.lengths), *(its[name] for its in times)) for name in names]
    header = ["", "KiB a token", "planned", *["step, s", "wider, s"][: len(times)]]
    publish(options.output, "long-sequences-{}-{}.md".format(*options.lengths), table(header, rows))


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
