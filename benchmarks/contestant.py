"""One rank of one contestant. race.py starts it; rank 0 writes the measurements as JSON."""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from measuring import PeakMemory, finish_job, join_job, synchronize
from torch import Tensor, nn

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from gpt import GPT

Step = Callable[[Tensor, Tensor], Tensor]
ADAMW = {"lr": 1e-4, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01}
WARM_UP_STEPS = 2
UPDATE_SECONDS: list[float] = []


def reference_model(job: dict[str, Any], device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    return GPT(8192, context=512, width=job["width"], layers=job["layers"], heads=job["width"] // 64).to(device)


def floor(model: nn.Module, _options: dict[str, Any], _device: torch.device) -> Step:
    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = model(tokens, targets)
        loss.backward()
        model.zero_grad()
        return loss

    return step


def _trainable(model: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _torch_step(model: nn.Module) -> Step:
    parameters = _trainable(model)
    optimizer = torch.optim.AdamW(parameters, fused=True, **ADAMW)  # type: ignore[arg-type]

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = model(tokens, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp(model: nn.Module, options: dict[str, Any], _device: torch.device) -> Step:
    return _torch_step(nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options))


def shard_fully(model: Any, device: torch.device, *, bf16: bool = False, **options: Any) -> nn.Module:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = dist.device_mesh.init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16 if bf16 else None), **options)
    return model


def fsdp2(model: nn.Module, options: dict[str, Any], device: torch.device) -> Step:
    return _torch_step(shard_fully(model, device, **options))


def _engine_step(engine: Any) -> Step:
    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        loss: Tensor = engine(tokens, targets)
        engine.backward(loss)
        start = time.perf_counter()
        engine.step()
        UPDATE_SECONDS.append(time.perf_counter() - start)
        return loss

    return step


def engine_config(**zero: Any) -> dict[str, Any]:
    optimizer = {"type": "AdamW", "params": dict(ADAMW)}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "optimizer": optimizer,
        "zero_optimization": zero,
    }


def deepspeed(model: nn.Module, options: dict[str, Any], device: torch.device) -> Step:
    import deepspeed as library

    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 10**7)
    zero = {"overlap_comm": device.type == "cuda", **buckets, **options.get("zero", {})}
    config = engine_config(stage=options["stage"], **zero) | options.get("config", {})
    return _engine_step(library.initialize(model=model, model_parameters=_trainable(model), config=config)[0])


def zerofit(model: nn.Module, options: dict[str, Any], _device: torch.device) -> Step:
    import zerofit as library

    config = engine_config(stage=options["stage"], **options.get("zero", {})) | {
        "communication": options.get("communication", {})
    }
    return _engine_step(library.initialize(model, config | options.get("config", {})))


LIBRARIES: dict[str, Callable[..., Step]] = {f.__name__: f for f in (floor, ddp, fsdp2, deepspeed, zerofit)}


def main() -> None:
    job, device = join_job()
    model = reference_model(job, device)
    step = LIBRARIES[job["library"]](model, job["options"], device)
    torch.manual_seed(dist.get_rank())
    text = torch.randint(8192, (job["tokens"] + 1,)).to(device)
    tokens, targets = (part.view(-1, min(job["tokens"], 512)) for part in (text[:-1], text[1:]))

    seconds, memory = [], PeakMemory(device)
    for index in range(WARM_UP_STEPS + job["steps"]):
        if index == WARM_UP_STEPS and job["memory"]:
            memory.start()
        dist.barrier()
        start = time.perf_counter()
        loss = step(tokens, targets)
        synchronize(device)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
    peak = memory.stop() if job["memory"] else 0
    timed = {"seconds": seconds[WARM_UP_STEPS:], "update": UPDATE_SECONDS[WARM_UP_STEPS:]}
    finish_job(job, timed | {"loss": loss.item(), "peak": peak})


if __name__ == "__main__":
    main()
