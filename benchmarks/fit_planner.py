"""Fits the constants of zerofit/planner/speed.py to a table of runs, and gives the error on runs left out of a fit.

The table is a CSV file of GPTs with an MLP of four times the width, in bf16 on hosts of 8 GPUs. Its columns are
width, heads, layers, device, gpus, seq_len, micro_batch, accumulation, stage, recomputed and tokens_per_second_per_gpu.
"""

import argparse
import csv
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from measuring import table
from scipy.optimize import least_squares
from transformers import GPT2Config

from zerofit.config import load_config
from zerofit.planner.hardware import GPUS, Hardware
from zerofit.planner.rows import Scenario
from zerofit.planner.speed import FITTED, Constants, Demand, step_seconds
from zerofit.planner.table import USUAL_SETTINGS, make_table

VOCABULARY, PER_HOST, FOLDS = 50_368, 8, 10
NETWORK = {"a100": 1600e9 / 8, "h100": 3200e9 / 8}
START, HIGHEST = np.log([0.8, 0.7, 0.5, 0.3, 4, 0.5, 0.3, 1e-5]), np.log([1, 1, 1, 1, 100, 1, 1, 1])


class Run(NamedTuple):
    device: str
    parameters: int
    demand: Demand
    hardware: Hardware
    seconds: float


def planned(line: dict[str, str]) -> Run:
    """As `zerofit plan --as-configured` sees it."""
    run, gpu = {key: int(value) for key, value in line.items() if key != "device"}, GPUS[line["device"]]
    settings = USUAL_SETTINGS | {
        "zero_optimization": {"stage": run["stage"]},
        "activation_checkpointing": {"enabled": bool(run["recomputed"])},
        "train_micro_batch_size_per_gpu": run["micro_batch"],
        "gradient_accumulation_steps": run["accumulation"],
    }
    hardware, shape = Hardware(gpu, PER_HOST, NETWORK[gpu.like]), (run["seq_len"],)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"n_embd": run["width"], "n_head": run["heads"], "n_layer": run["layers"], "n_positions": shape[0]}
        GPT2Config(vocab_size=VOCABULARY, architectures=["GPT2LMHeadModel"], **sizes).save_pretrained(folder)
        scenario = Scenario(
            folder, run["gpus"], 0, None, shape, True, load_config(settings), PER_HOST, as_configured=True
        )
        plan = make_table(scenario)
    seconds = run["seq_len"] * run["micro_batch"] * run["accumulation"] / run["tokens_per_second_per_gpu"]
    return Run(line["device"], plan.parameters, plan.rows[0].demands[0], hardware, seconds)


def constants_of(logarithms: np.ndarray) -> Constants:
    values = np.exp(logarithms).tolist()
    return Constants({"a100": values[0], "h100": values[1]}, {"a100": values[2], "h100": values[3]}, *values[4:])


def ratios(runs: list[Run], constants: Constants) -> np.ndarray:
    return np.array([step_seconds(run.demand, run.hardware, constants) / run.seconds for run in runs])


def fit(runs: list[Run]) -> Constants:
    """With a loss that gives little weight to a few runs that are far off."""
    found = least_squares(
        lambda each: np.log(ratios(runs, constants_of(each))),
        START,
        bounds=(-np.inf, HIGHEST),
        loss="soft_l1",
        f_scale=0.03,
    )
    return constants_of(found.x)


def size_of(run: Run) -> str:
    billions = run.parameters / 1e9
    return "under 1B" if billions < 1 else "1B to 10B" if billions < 10 else "over 10B"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, help="the CSV file")
    with parser.parse_args().runs.open(newline="", encoding="utf-8-sig") as file:
        runs = [planned(line) for line in csv.DictReader(file)]
    errors = defaultdict(list)
    for fold in range(FOLDS):
        left_out, others = runs[fold::FOLDS], [run for at, run in enumerate(runs) if at % FOLDS != fold]
        for run, ratio in zip(left_out, ratios(left_out, fit(others)), strict=True):
            for group in ("all", run.device, size_of(run)):
                errors[group].append(abs(ratio - 1))
    errors["all, with the constants in the code"] = list(abs(ratios(runs, FITTED) - 1))
    rows = [
        (group, len(each), *(f"{e:.1%}" for e in np.percentile(each, [50, 90, 100]))) for group, each in errors.items()
    ]
    print(fit(runs), table(("", "runs", "median", "9th decile", "worst"), rows), sep="\n\n")


if __name__ == "__main__":
    main()
