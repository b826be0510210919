"""The autotuner against an exhaustive sweep of real runs of the same candidates.

python benchmarks/autotuning.py [--only gpt] [--reuse-sweep]
"""

import argparse
import contextlib
import dataclasses
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measuring import MIB, behind_a_link, publish, run_job, table
from pydantic import TypeAdapter

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.choices import read_fixes
from zerofit.autotuning.cost_models.time_model import NOISE
from zerofit.autotuning.driver.launching import run_trial
from zerofit.autotuning.driver.record import Files, Record
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.findings import Survey, TrialSpec
from zerofit.autotuning.settings import with_candidate
from zerofit.autotuning.space import Space
from zerofit.autotuning.trial import Trial
from zerofit.cli.launch import add_job_options, job_of
from zerofit.config.tuning import CandidatesConfig

SCRIPT = str(Path(__file__).with_name("tuning_workloads.py"))
RANKS, LONG_RUN_STEPS = 2, 200
_TRIALS = TypeAdapter(list[Trial])


class Case(NamedTuple):
    varied: str
    """All other settings are fixed, to keep the space small enough to sweep."""
    limits_mib: tuple[int, ...]
    link_gbit: int | None = None
    maps_tensors: bool = False
    """malloc then leaves no holes, so the peak is that of the tensors, as it is on a GPU."""


CASES = {
    "gpt": Case(
        "stage=1,3 offload_optimizer=none,nvme shared_memory micro_batch=2,4,8 recomputation=0,1", (1000, 760, 630)
    ),
    "convnet": Case("stage=0,3 micro_batch recomputation=0,0.5,1", (800, 420)),
    "lora": Case("stage=1,3 shared_memory micro_batch recomputation=0,1", (700, 620)),
    "long": Case(
        "recomputation=0,1 keep=none,attention offload_activations tiling sequence_size micro_batch=1", (1100, 880)
    ),
    "mixture": Case("stage=1,3 unsharded_units=0,4 expert_size micro_batch recomputation=0,1", (1000, 735)),
    "link": Case("stage=1,3 unsharded_units=0,6 tensor_size pipeline_stages micro_batch=4,8 compile", (900, 640), 1),
}
CASES["long-mapped"] = CASES["long"]._replace(limits_mib=(850, 650), maps_tensors=True)


def workload_of(name: str) -> str:
    return name.partition("-")[0]


def fixes_of(name: str) -> list[str]:
    varied = {word.partition("=")[0]: word for word in CASES[name].varied.split()}
    return [varied.get(key, key) for key in CandidatesConfig.keys() if varied.get(key) != key]  # noqa: SIM118


def run(name: str, spec: TrialSpec) -> Trial:
    add_job_options(parser := argparse.ArgumentParser())
    trial = run_trial(job_of(parser.parse_args(["-n", str(RANKS), SCRIPT, workload_of(name)])), spec, 3600)
    if trial.result != "ok":
        raise SystemExit(f"{name}, {spec.candidate}: {trial.cause}\n{trial.output}")
    print(f"{name}: {trial.candidate}: {trial.step_seconds:.3f} s, {trial.peak / MIB:.0f} MiB", flush=True)
    return trial


def spec_of(survey: Survey, candidate: Candidate, timed_steps: int | None = None) -> TrialSpec:
    return TrialSpec(candidate, survey.batches(candidate.mesh), timed_steps=timed_steps)


def sweep(name: str, file: Path) -> None:
    fixes = read_fixes(fixes_of(name))
    profile = run(name, TrialSpec(profile=True, fixes=fixes))
    survey = profile.findings.survey
    assert survey
    trials = [run(name, spec_of(survey, each)) for each in Space(survey, fixes, [profile])]
    lean = [dataclasses.replace(t, findings=dataclasses.replace(t.findings, survey=None)) for t in trials]
    file.write_bytes(_TRIALS.dump_json(lean))


def tune(name: str, limit: int, folder: Path) -> Search:
    files, fixes = Files(folder / f"{name}-{limit // MIB}.json"), fixes_of(name)
    flags = [f"--output={files.config}", f"--memory-limit={limit // MIB}MiB", *(f"--fix={fix}" for fix in fixes)]
    subprocess.run(
        [sys.executable, "-m", "zerofit", "autotune", "-n", str(RANKS), *flags, SCRIPT, workload_of(name)], check=True
    )
    return Search(TypeAdapter(Record).validate_json(files.record.read_bytes()).trials, read_fixes(fixes), limit)


def side_by_side(name: str, search: Search, candidates: list[Candidate]) -> list[list[float]]:
    def contend(place: int) -> list[float]:
        candidate = candidates[place]
        config = with_candidate(search.base, candidate, search.survey.batches(candidate.mesh), str(Path.cwd()))
        job = {"ranks": RANKS, "device": "cpu", "workload": workload_of(name), "config": config, "pipes": pipes}
        return list(run_job("tuning_duel.py", job | {"places": [place, (place + 1) % count]}, {})["seconds"])

    count = len(candidates)
    with tempfile.TemporaryDirectory() as pipes, ThreadPoolExecutor(count) as threads, contextlib.ExitStack() as exits:
        for place, rank in itertools.product(range(count), range(RANKS)):
            os.mkfifo(pipe := Path(pipes, f"{place}-{rank}"))
            exits.callback(os.close, os.open(pipe, os.O_RDWR))  # or a token would go with the job that left it
        return list(threads.map(contend, range(count)))


def judge(name: str, search: Search, swept: dict[Candidate, Trial]) -> list[object]:
    assert search.winner and search.winner.candidate
    chosen = search.winner.candidate
    swept = {c: dataclasses.replace(trial, common_pace=search.winner.common_pace) for c, trial in swept.items()}
    fitting = sorted((c for c in swept if swept[c].peak <= search.limit), key=lambda c: swept[c].step_seconds)
    # One noisy run each cannot tell the sweep's best from its third, so all three are measured again.
    rivals = list(dict.fromkeys([chosen, *fitting[:3]]))
    times = side_by_side(name, search, rivals)
    ratios = {c: statistics.median(map(operator.truediv, times[0], its)) for c, its in zip(rivals, times, strict=True)}

    def long_run(candidate: Candidate) -> int:
        steps = LONG_RUN_STEPS - search.base.autotuning.start_profile_step
        return run(name, spec_of(search.survey, candidate, steps)).peak

    # A rival that is clearly faster counts only if it too stays under the limit.
    against = max(ratio for c, ratio in ratios.items() if ratio <= 1 + NOISE or long_run(c) <= search.limit)
    unseen = [(candidate, trial) for candidate, trial in swept.items() if candidate not in search.tried]
    memory_errors = [abs(search.memory.peak(c).mean / trial.peak - 1) for c, trial in unseen]
    time_errors = [abs(search.time.seconds(c).mean / trial.step_seconds - 1) for c, trial in unseen]
    return [
        name,
        search.limit // MIB,
        str(chosen),
        f"{len(search.trials)} of {len(swept)}",
        f"{against:.2f}",
        f"{long_run(chosen) / MIB:.0f}",
        *(f"{statistics.median(errors):.1%} ({max(errors):.0%})" for errors in (memory_errors, time_errors)),
    ]


def rows_of(name: str, folder: Path, *, reuses_sweep: bool) -> Iterator[list[object]]:
    if not ((file := folder / f"sweep-{name}.json").exists() and reuses_sweep):
        sweep(name, file)
    swept = {trial.candidate: trial for trial in _TRIALS.validate_json(file.read_bytes()) if trial.candidate}
    for limit in CASES[name].limits_mib:
        yield (row := judge(name, tune(name, limit * MIB, folder), swept))
        print(*row, sep=" | ", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--reuse-sweep", action="store_true", help="if the folder has one")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/autotuning"))
    parser.add_argument("--case", help=argparse.SUPPRESS)  # in a process of its own, behind its link
    options, rows = parser.parse_args(), []
    options.output.mkdir(parents=True, exist_ok=True)
    if options.case:
        rows = list(rows_of(options.case, options.output, reuses_sweep=options.reuse_sweep))
        (options.output / f"rows-{options.case}.json").write_text(json.dumps(rows))
        return
    for name in options.only:
        malloc = {"MALLOC_MMAP_THRESHOLD_": "131072"} if CASES[name].maps_tensors else {}
        under = behind_a_link(gbit) if (gbit := CASES[name].link_gbit) else []
        subprocess.run([*under, sys.executable, *sys.argv, "--case", name], check=True, env=os.environ | malloc)
        rows += json.loads((options.output / f"rows-{name}.json").read_text())
    header = "job", "limit, MiB", "chosen", "launches", "step against the best", "peak in 200 steps, MiB"
    publish(options.output, "autotuning.md", table((*header, "memory error", "time error"), rows))


if __name__ == "__main__":
    main()
