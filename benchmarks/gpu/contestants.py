"""One library trains a Hugging Face Llama on one device. All compute in bf16, and keep weights and AdamW in fp32."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
import torch.distributed as dist
from contestant import ADAMW, engine_config
from measuring import synchronize
from torch import Tensor, nn

from zerofit.autotuning.tracing.memory import MemoryTracer

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Workload:
    device: str
    llama: dict[str, Any]
    """For LlamaConfig."""
    batch: tuple[int, int]
    warm_up_steps: int
    steps: int
    profiles: bool
    memory: int | None = None
    """The bytes past which it runs out of memory."""


@dataclass(frozen=True)
class Contestant:
    name: str
    library: str
    compiles: bool = False
    zero: dict[str, Any] = field(default_factory=dict)
    """The config's zero_optimization. FSDP2 offloads if it has `offload_optimizer`."""
    bf16_moments: bool = False
    config: dict[str, Any] = field(default_factory=dict)
    """Further keys for zerofit."""
    change: Callable[[Any], Any] | None = None
    """What is done to the model first."""


@dataclass(frozen=True)
class Result:
    seconds: list[float]
    losses: list[float]
    flops: int
    peak_bytes: int
    host_bytes: int


def _compile_blocks(model: Any, contestant: Contestant) -> None:
    for block in model.model.layers if contestant.compiles else ():
        block.compile()


def _fused_adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)  # type: ignore[arg-type]


def _torch_step(model: nn.Module, *, autocasts: bool) -> Step:
    optimizer = _fused_adamw(model)

    def step(tokens: Tensor) -> Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocasts):
            loss: Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def plain(model: Any, contestant: Contestant) -> Step:
    _compile_blocks(model, contestant)
    return _torch_step(model, autocasts=True)


def fsdp2(model: Any, contestant: Contestant) -> Step:
    from torch.distributed import fsdp

    _compile_blocks(model, contestant)
    mesh, precision = dist.init_device_mesh(model.device.type, (1,)), fsdp.MixedPrecisionPolicy(torch.bfloat16)
    offloads = "offload_optimizer" in contestant.zero
    offload = fsdp.CPUOffloadPolicy(pin_memory=model.device.type == "cuda") if offloads else fsdp.OffloadPolicy()
    for module in (*model.model.layers, model):
        fsdp.fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
    return _torch_step(model, autocasts=False)


def _engine_step(engine: Any) -> Step:
    def step(tokens: Tensor) -> Tensor:
        loss: Tensor = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def deepspeed(model: Any, contestant: Contestant) -> Step:
    import deepspeed as library

    _compile_blocks(model, contestant)
    config = engine_config(**contestant.zero) | {"bf16": {"enabled": True}}
    del config["optimizer"]  # its own fused AdamW needs a toolkit, and minutes to build
    return _engine_step(library.initialize(model=model, optimizer=_fused_adamw(model), config=config)[0])


def zerofit(model: Any, contestant: Contestant) -> Step:
    import zerofit as library

    bf16 = {"enabled": True, "bf16_optimizer_states": contestant.bf16_moments}
    config = engine_config(**contestant.zero) | {"bf16": bf16, "compile": {"enabled": contestant.compiles}}
    engine = library.initialize(model, config | contestant.config)
    assert engine.kernels != "pytorch", "the kernels did not build"
    return _engine_step(engine)


def with_qlora(model: Any) -> Any:
    import peft
    from transformers import BitsAndBytesConfig

    four_bits = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = {"config": model.config, "state_dict": model.state_dict(), "dtype": torch.bfloat16}
    quantised = type(model).from_pretrained(None, quantization_config=four_bits, **options)
    return peft.get_peft_model(quantised, peft.LoraConfig(r=16, target_modules="all-linear")).train()


def with_float8(model: Any) -> Any:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model.model, config=Float8LinearConfig(emulate=model.device.type == "cpu"))
    return model


def _flops_of_a_step(model: Any, batch: tuple[int, int]) -> int:
    """Six for each weight of a matrix product and each token, and the causal half of attention."""
    weights = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    attention = model.config.num_hidden_layers * model.config.hidden_size * batch[1]
    return int(6 * (weights + attention) * batch[0] * batch[1])


def _log_a_profile(step: Callable[[], object], device: torch.device) -> None:
    with torch.profiler.profile() as profile:
        step()
        synchronize(device)
    for key in ("self_device_time_total", "self_cpu_time_total"):
        print(profile.key_averages().table(sort_by=key, row_limit=35, max_name_column_width=90))


def _within(memory: int, step: Step, device: torch.device) -> Step:
    """A CPU cannot be made to run out of so little, so there the tensors of a step are counted."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(memory / torch.cuda.mem_get_info()[1])
        return step

    def counted(tokens: Tensor) -> Tensor:
        (tracer := MemoryTracer([], {}, device)).begin()
        try:
            loss = step(tokens)
        finally:
            tracer.end()
        if tracer.timeline(1, 0).live.sum(1).max() > memory:
            raise MemoryError
        return loss

    return counted


def measure(contestant: Contestant, workload: Workload) -> Result:
    """Call it in a new process."""
    from transformers import LlamaConfig, LlamaForCausalLM

    start, on_gpu = time.perf_counter(), workload.device == "cuda"
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.manual_seed(0)
    with device:
        model = LlamaForCausalLM(LlamaConfig(**workload.llama, tie_word_embeddings=True, use_cache=False))
        tokens = torch.randint(model.config.vocab_size, workload.batch)
    flops = _flops_of_a_step(model, workload.batch)
    model = contestant.change(model) if contestant.change else model
    step = {f.__name__: f for f in (plain, fsdp2, deepspeed, zerofit)}[contestant.library](model, contestant)
    step = _within(workload.memory, step, device) if workload.memory else step
    print(f"set up in {time.perf_counter() - start:.1f} s", flush=True)

    seconds, losses = [], []
    for index in range(workload.warm_up_steps + workload.steps):
        if index == workload.warm_up_steps and on_gpu:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        loss = step(tokens)
        synchronize(device)
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
        print(f"step {index + 1}: {seconds[-1]:.4f} s, loss {losses[-1]:.4f}", flush=True)
    peak, host = torch.cuda.max_memory_allocated() if on_gpu else 0, psutil.Process().memory_info().rss
    if workload.profiles:
        _log_a_profile(lambda: step(tokens), device)
    return Result(seconds[workload.warm_up_steps :], losses, flops, peak, host)
