"""The parts `race`, `offload` and `quantised`: who runs on which model, and the tables."""

import functools
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import replace

import torch
from measuring import table, with_spread

from gpu import bandwidth
from gpu.check import Check
from gpu.contestants import Contestant, Result, Workload, measure, with_float8, with_qlora
from zerofit.config import load_config
from zerofit.training.monitor.flops import peak_tflops

GIB = 2**30
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# The shapes of Llama 3.2.
LLAMA_1B = dict(zip(_SIZES, (128_256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8)
LLAMA_3B = dict(zip(_SIZES, (128_256, 3072, 8192, 28, 24), strict=True), num_key_value_heads=8)
LLAMA_TINY = dict(zip(_SIZES, (64, 32, 64, 2, 4), strict=True), num_key_value_heads=2)
# Of the first loss. bf16 rounds differently in each library, and a step that was not made changes more than this.
_LOSS_TOLERANCE = 0.01


def _workload(check: Check, llama: dict[str, int], warm_up_steps: int, steps: int) -> Workload:
    if check.rehearses:
        return Workload(check.device, LLAMA_TINY, (2, 16), 1, 2, check.profiles)
    return Workload(check.device, llama, (2, 4096), warm_up_steps, steps, check.profiles)


def _cells(result: Result, workload: Workload) -> list[str]:
    seconds = statistics.median(result.seconds)
    peak = peak_tflops(load_config({"bf16": {"enabled": True}}), torch.device(workload.device))
    return [
        with_spread([1000 * each for each in result.seconds], 0),
        f"{workload.batch[0] * workload.batch[1] / seconds:,.0f}",
        f"{result.flops / seconds / (peak * 1e12):.1%}" if peak else "",
        f"{result.peak_bytes / GIB:.1f}",
        f"{result.host_bytes / GIB:.1f}",
    ]


def _run(check: Check, title: str, contestants: Sequence[Contestant], workload: Workload) -> None:
    header = "", "step, ms", "tokens/s", "MFU", "GPU's peak, GiB", "host, GiB", "loss, off by"
    check.write(f"## {title}\n\n{table(header, [])}")
    reference: list[float] = []
    for contestant in contestants:
        job = functools.partial(check.call, measure, contestant, workload, seconds=240)
        if result := check.attempt(contestant.name, job):
            reference = reference or result.losses
            off_by = (torch.tensor(result.losses) - torch.tensor(reference)).abs().max().item()
            check.write(f"| {' | '.join([contestant.name, *_cells(result, workload)])} | {off_by:.3f} |")
            if contestant.library == "zerofit" and not off_by < _LOSS_TOLERANCE * reference[0]:
                check.fail(contestant.name, "its losses are not those of the table's first row")
    check.write("")


def _kernels(check: Check) -> None:
    rates = check.call(bandwidth.measure, check.device, 1 << (12 if check.rehearses else 29), seconds=60)
    copy = next(iter(rates.values()))
    rows = [(name, f"{rate / 1e9:,.0f}", f"{rate / copy:.0%}") for name, rate in rates.items()]
    check.write(f"## The kernels\n\n{table(('', 'GB/s', 'of the copy'), rows)}\n")


def race(check: Check) -> None:
    check.attempt("kernels", lambda: _kernels(check))
    workload = _workload(check, LLAMA_1B, warm_up_steps=3, steps=9)
    ours = [Contestant(f"zerofit stage {stage}", "zerofit", zero={"stage": stage}) for stage in (1, 3)]
    tiled = Contestant("zerofit stage 3, tiled loss", "zerofit", zero={"stage": 3}, config={"tiling": {"loss": True}})
    eager = [Contestant("plain PyTorch", "plain"), Contestant("FSDP2", "fsdp2"), *ours, tiled]
    frugal = Contestant("zerofit stage 3, bf16 moments", "zerofit", zero={"stage": 3}, bf16_moments=True)
    theirs = [Contestant(f"DeepSpeed stage {stage}", "deepspeed", zero={"stage": stage}) for stage in (1, 3)]
    _run(check, "Eager", [*eager, frugal, *theirs], workload)
    compiled = [replace(each, name=f"{each.name}, compiled", compiles=True) for each in eager]
    _run(check, "Each block compiled", compiled[-1:] if check.rehearses else compiled, workload)


def offload(check: Check) -> None:
    host = {"device": "cpu", "pin_memory": True}
    everything = {"stage": 3, "offload_optimizer": host, "offload_param": host}
    with tempfile.TemporaryDirectory() as folder:
        disk = everything | {"offload_optimizer": {"device": "nvme", "nvme_path": folder, "pin_memory": True}}
        contestants = [
            Contestant("FSDP2, CPU offload", "fsdp2", zero=everything),
            Contestant("zerofit, all on the host", "zerofit", zero=everything),
            Contestant("zerofit, optimizer on disk", "zerofit", zero=disk),
        ]
        _run(check, "Offload", contestants, _workload(check, LLAMA_3B, warm_up_steps=1, steps=3))


def quantised(check: Check) -> None:
    workload, stage_3 = _workload(check, LLAMA_1B, warm_up_steps=3, steps=9), {"stage": 3}
    on_host = stage_3 | {"offload_param": {"device": "cpu", "pin_memory": True}}
    qlora = [
        Contestant("QLoRA, plain PyTorch", "plain", change=with_qlora),
        Contestant("QLoRA, zerofit stage 3", "zerofit", zero=stage_3, change=with_qlora),
        Contestant("QLoRA, zerofit, weights on the host", "zerofit", zero=on_host, change=with_qlora),
    ]
    _run(check, "QLoRA", qlora, workload)
    # FP8 pays only where a compiler fuses its casts.
    compiles, section = not check.rehearses, {"fp8": {"enabled": True, "emulate": check.rehearses}}
    fp8 = [
        Contestant("FP8, FSDP2", "fsdp2", compiles, change=with_float8),
        Contestant("FP8, zerofit stage 3", "zerofit", compiles, stage_3, config=section),
        Contestant("bf16, zerofit stage 3", "zerofit", compiles, stage_3),
    ]
    _run(check, "FP8, each block compiled", fp8, workload)
