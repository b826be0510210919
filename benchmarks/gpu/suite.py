"""The part `tests`: the commands that a user tries first, and the project's tests with their ranks on one GPU."""

import importlib.util
import json
import os
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from measuring import table

from gpu.check import ROOT, Check, JobFailed

FOLDERS = [
    "checkpoint",
    "comm",
    "compat",
    "engine",
    "integrations",
    "low_precision",
    "ops/test_kernels.py",
    "optim",
    "parallel",
    "tiling",
    "training",
    "zero",
]
PROBE = "tests/comm/transports/test_collectives.py"
# A worker of pytest keeps up to seven ranks, and each process has a CUDA context.
BYTES_FOR_A_WORKER = 9 << 30


def _zerofit(check: Check, title: str, *arguments: object, lines: int) -> None:
    output = check.python("-m", "zerofit", *arguments, seconds=240)
    last = "\n".join(output.splitlines()[-lines:])
    check.write(f"## {title}\n\n```text\n{last}\n```\n")


def _demo(check: Check) -> None:
    steps = ["--steps", "2"] * check.rehearses
    _zerofit(check, "The demo", "launch", "-n", 1, "examples/pretrain_gpt.py", *steps, lines=4)


def _autotune(check: Check) -> None:
    narrow = ["--fix", "stage=1", "--fix", "recomputation", "--fix", "offload_optimizer"] * check.rehearses
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-n", 1, "--output", Path(folder, "best.json"), "--nvme-path", folder, *narrow]
        _zerofit(check, "The autotuner", "autotune", *flags, "examples/pretrain_gpt.py", lines=24)


def _pytest(check: Check, backend: str, *arguments: object, seconds: float) -> None:
    variables = {"ZEROFIT_TEST_DEVICE": check.device, "ZEROFIT_TEST_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    variables["PYTHONPATH"] = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "benchmarks")])
    variables["GPU_CHECK_RESULTS"] = str(check.folder / "tests.jsonl")
    flags = "-q", "--tb=short", "-p", "no:cacheprovider"
    check.python("-m", "pytest", *flags, *arguments, seconds=seconds, environment=variables)


def _choose_backend(check: Check) -> str:
    importlib.import_module("pytest")
    try:
        _pytest(check, "nccl", PROBE, "-k", "in_place", seconds=90)
    except JobFailed as error:
        check.write(f"Two ranks could not share the GPU over NCCL: {error}\n")
    else:
        return "nccl"
    try:
        _pytest(check, "nccl", PROBE, "-k", "one_rank", seconds=90)
        check.write("One rank that was made to issue its NCCL calls trained like plain PyTorch.\n")
    except JobFailed as error:
        check.fail("one rank over NCCL", str(error))
    return "gloo"


def _worker_flags(check: Check) -> list[str]:
    if check.rehearses or not importlib.util.find_spec("xdist"):
        return []
    workers = min((os.cpu_count() or 1) // 2, torch.cuda.mem_get_info()[0] // BYTES_FOR_A_WORKER)
    return [f"--numprocesses={max(workers, 1)}", "--maxschedchunk=1"]


def _suite(check: Check, backend: str) -> None:
    importlib.import_module("pytest")
    results = check.folder / "tests.jsonl"
    results.write_text("")
    paths = [PROBE, "tests/engine/data/test_data.py"] if check.rehearses else [f"tests/{name}" for name in FOLDERS]
    flags = ["-p", "gpu.pytest_plugin", "--continue-on-collection-errors", *_worker_flags(check)]
    start, problem = time.monotonic(), None
    try:
        _pytest(check, backend, *flags, *paths, seconds=check.seconds_left)
    except JobFailed as error:
        problem = error

    entries = [json.loads(line) for line in results.read_text().splitlines()]
    collected = sum(entry.get("collected", 0) for entry in entries)
    tests = {entry["test"]: entry for entry in entries if "test" in entry}
    counts = Counter(entry["outcome"] for entry in tests.values())
    route = "gloo" if check.rehearses else "NCCL" if backend == "nccl" else "gloo, with CUDA tensors"
    row = counts["passed"], counts["failed"], counts["skipped"], collected - len(tests)
    check.write(f"## The tests\n\nRanks talked over {route}. It took {time.monotonic() - start:.0f} s.\n")
    check.write(table(("passed", "failed", "skipped", "not reached"), [row]) + "\n")
    for name, entry in tests.items():
        if entry["outcome"] == "failed":
            check.fail(name, entry["text"].strip().rpartition("\n")[2])
    if problem and not counts["failed"] and (check.seconds_left or not tests):
        raise problem


def run(check: Check) -> None:
    """One after the other, since the autotuner measures the whole GPU. The suite takes the time that is left."""
    check.attempt("doctor", lambda: _zerofit(check, "zerofit doctor", "doctor", lines=30))
    check.attempt("demo", lambda: _demo(check))
    check.attempt("autotuner", lambda: _autotune(check))
    backend = check.attempt("NCCL", lambda: _choose_backend(check)) or "nccl"
    check.attempt("suite", lambda: _suite(check, backend))
