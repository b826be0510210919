"""One rank of one contestant. checkpoints.py starts it."""

import os
import shutil
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from contestant import engine_config, reference_model, shard_fully
from measuring import PeakMemory, finish_job, join_job, synchronize
from torch import Tensor, nn

REPEATS = 3


class TorchEngine:
    """FSDP2 and torch.distributed.checkpoint, as PyTorch's documentation combines them."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model = shard_fully(model, device)
        self._optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def __call__(self, *inputs: Tensor) -> Any:
        return self._model(*inputs)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self) -> None:
        self._optimizer.step()
        self._optimizer.zero_grad()

    def _state(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_state_dict

        return dict(zip(("model", "optimizer"), get_state_dict(self._model, self._optimizer), strict=True))

    def save_checkpoint(self, folder: str) -> None:
        from torch.distributed.checkpoint import save

        save(self._state(), checkpoint_id=folder)

    def load_checkpoint(self, folder: str) -> None:
        from torch.distributed.checkpoint import load
        from torch.distributed.checkpoint.state_dict import set_state_dict

        load(state := self._state(), checkpoint_id=folder)
        set_state_dict(
            self._model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


def start(job: dict[str, Any], device: torch.device) -> Any:
    model, options = reference_model(job, device), job["options"]
    if job["library"] == "fsdp2":
        return TorchEngine(model, device)
    config = engine_config(stage=options["stage"])
    if job["library"] == "zerofit":
        import zerofit

        return zerofit.initialize(model, config | {"checkpoint": {"background": options["background"]}})
    import deepspeed

    config["zero_optimization"] |= {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    return deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]


def for_each_file(folder: str, action: Callable[[int], None]) -> None:
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    for path in files[dist.get_rank() :: dist.get_world_size()]:
        with path.open("rb") as file:
            action(file.fileno())


def drop_from_cache(descriptor: int) -> None:
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    job, device = join_job()
    engine, folder = start(job, device), str(Path(job["folder"], "run"))
    tokens = torch.randint(8192, (1, 16), device=device)

    def train() -> float:
        engine.backward(loss := engine(tokens, tokens.roll(-1)))
        engine.step()
        return float(loss.detach())

    def seconds_of(action: Callable[..., object], *arguments: Any) -> float:
        dist.barrier()
        began = time.perf_counter()
        action(*arguments)
        synchronize(device)
        dist.barrier()
        return time.perf_counter() - began

    def extra_bytes_of(action: Callable[[str], object]) -> int:
        peaks = []
        for work in (lambda: time.sleep(0.3), lambda: seconds_of(action, folder)):
            (memory := PeakMemory(device)).start()
            work()
            peaks.append(memory.stop())
        return max(0, peaks[1] - peaks[0])

    def make_durable() -> None:
        if job["library"] == "zerofit":
            engine.wait_for_checkpoint()
        for_each_file(folder, os.fsync)  # DeepSpeed alone does not sync

    train()
    if job["memory"]:
        save, load = engine.save_checkpoint, engine.load_checkpoint
        return finish_job(job, {"save": extra_bytes_of(save), "load": extra_bytes_of(load)})
    seconds = defaultdict(list)
    for _ in range(REPEATS):
        seconds["returns"].append(seconds_of(engine.save_checkpoint, folder))
        seconds["durable"].append(seconds["returns"][-1] + seconds_of(make_durable))
        loss = train()
        for_each_file(folder, drop_from_cache)
        for kind in ("cold", "cached"):
            seconds[kind].append(seconds_of(engine.load_checkpoint, folder))
        assert train() == loss, "the load did not restore the weights"
        seconds_of(lambda: None if dist.get_rank() else shutil.rmtree(folder))
    finish_job(job, seconds)


if __name__ == "__main__":
    main()
