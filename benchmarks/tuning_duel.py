"""One rank of one contender in benchmarks/autotuning.py's comparison.

The contenders are separate jobs, since one heap would change their page faults. They take turns step by step, passing
a token round a ring of pipes, so that a slow minute hits all alike.
"""

import os
import select
import time
from pathlib import Path

import torch
from measuring import finish_job, join_job
from tuning_workloads import WORKLOADS

import zerofit

WARM_UP, STEPS = 2, 20


def main() -> None:
    job, _ = join_job()
    torch.manual_seed(0)
    workload = WORKLOADS[job["workload"]]()
    engine = zerofit.initialize(workload.model, job["config"])
    mine, following = (os.open(Path(job["pipes"], f"{place}-{engine.rank}"), os.O_RDWR) for place in job["places"])
    torch.manual_seed(engine.data_parallel_rank)
    batch, seconds = workload.sample(engine.train_batch_size() // engine.data_parallel_size), []
    for turn in range(WARM_UP + STEPS + 1):  # in the last, others are already exiting
        if turn or job["places"][0]:
            if not select.select([mine], [], [], 300)[0]:
                raise SystemExit("Another contender has stopped.")
            os.read(mine, 1)
        torch.distributed.barrier()  # or the step would wait for the last contender's slower rank
        start = time.perf_counter()
        engine.train_batch(batch, lambda engine, micro_batch: workload.loss(engine, *micro_batch))
        seconds.append(time.perf_counter() - start)
        os.write(following, b".")
    finish_job(job, {"seconds": seconds[WARM_UP:-1]})


if __name__ == "__main__":
    main()
