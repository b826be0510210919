"""How much of its traffic each library hides behind computation, on a slow link. It needs iproute2 and `unshare`.

The computation is simulated: a block sleeps, which leaves the cores free as a GPU does. The link is the loopback of a
network namespace, with a limit on its rate.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contestant import LIBRARIES
from measuring import behind_a_link, finish_job, join_job, publish, run_job, table, with_spread
from torch import Tensor, nn

LAYERS, WIDTH = 12, 1024
FORWARD_SECONDS, BACKWARD_SECONDS = 0.025, 0.05
WARM_UP, STEPS = 3, 6
GLOO = {"communication": {"shared_memory": False}}
# The peers get buckets of one block, with which they can start as early as zerofit.
BY_BLOCK = {
    "overlap_comm": True,
    "reduce_bucket_size": WIDTH * (WIDTH + 1),
    "stage3_prefetch_bucket_size": 2 * WIDTH * (WIDTH + 1),
    "stage3_max_reuse_distance": 0,
}


class Contestant(NamedTuple):
    library: str
    options: dict[str, Any]
    ranks: int = 2
    gbit: int | None = 2
    """For all ranks together."""


HYBRID = Contestant("zerofit", {"stage": 3, "zero": {"shard_size": 2}} | GLOO, ranks=4, gbit=6)
CONTESTANTS = {
    "DDP": Contestant("ddp", {"bucket_cap_mb": 4}),
    "FSDP2, not resharded after forward": Contestant("fsdp2", {"reshard_after_forward": False}),
    "FSDP2": Contestant("fsdp2", {}),
    **{f"DeepSpeed stage {s}": Contestant("deepspeed", {"stage": s, "zero": BY_BLOCK}) for s in (2, 3)},
    **{f"zerofit stage {s}": Contestant("zerofit", {"stage": s} | GLOO) for s in range(4)},
    "zerofit, 2 groups of 2": HYBRID,
    "zerofit, 2 groups of 2, no limit": HYBRID._replace(gbit=None),
}


class SleepingBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        hidden = self.linear(hidden)
        hidden.register_hook(lambda _: time.sleep(BACKWARD_SECONDS))
        time.sleep(FORWARD_SECONDS)
        return hidden.tanh()


class SleepingModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.blocks = nn.Sequential(*(SleepingBlock() for _ in range(LAYERS)))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.mse_loss(self.blocks(inputs), targets)


def measure_on_a_rank() -> None:
    job, device = join_job()
    step, batch = LIBRARIES[job["library"]](SleepingModel(), job["options"], device), torch.randn(2, 1, WIDTH)
    seconds = []
    for _ in range(WARM_UP + STEPS):  # with no barrier between them, since traffic may reach into the next step
        start = time.perf_counter()
        step(*batch)
        seconds.append(time.perf_counter() - start)
    torch.distributed.barrier()
    finish_job(job, {"seconds": seconds[WARM_UP:]})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    compute = LAYERS * (FORWARD_SECONDS + BACKWARD_SECONDS)
    ratios: dict[str, list[float]] = {name: [] for name in CONTESTANTS}
    for _ in range(options.rounds):
        for name, each in CONTESTANTS.items():
            job = each._asdict() | {"device": "cpu"}
            measured = run_job("overlap.py", job, {"GLOO_SOCKET_IFNAME": "lo"}, under=behind_a_link(each.gbit))
            ratios[name] += [seconds / compute for seconds in measured["seconds"]]
    rows = [(name, each.ranks, each.gbit or "", with_spread(ratios[name])) for name, each in CONTESTANTS.items()]
    publish(options.output, "overlap.md", table(("", "ranks", "Gbit/s", "step / computation"), rows))


if __name__ == "__main__":
    (measure_on_a_rank if "RANK" in os.environ else main)()
