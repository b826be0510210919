"""One rank of benchmarks/autotuning.py's comparison: an engine for each config, taking turns step by step."""

import functools
from typing import Any

import torch
from measuring import alternate, finish_job, join_job
from tuning_workloads import WORKLOADS, Workload

import zerofit

STEPS = 25


def step(engine: zerofit.Engine, workload: Workload) -> None:
    for _ in range(engine.gradient_accumulation_steps()):
        engine.backward(workload.loss(engine, *workload.sample(engine.train_micro_batch_size_per_gpu())))
        engine.step()


def stepper(name: str, config: dict[str, Any]) -> Any:
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    return functools.partial(step, zerofit.initialize(workload.model, config), workload)


if __name__ == "__main__":
    job, _ = join_job()
    steppers = {str(index): stepper(job["workload"], config) for index, config in enumerate(job["configs"])}
    finish_job(job, alternate(steppers, STEPS))
