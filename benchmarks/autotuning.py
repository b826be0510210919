"""The autotuner against an exhaustive sweep of real runs of the same candidates.

python benchmarks/autotuning.py [--only gpt] [--reuse-sweep]
"""

import argparse
import contextlib
import dataclasses
import itertools
import operator
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from measuring import MIB, publish, run_job, table
from pydantic import TypeAdapter

from zerofit.autotuning.candidates import Candidate, with_candidate
from zerofit.autotuning.driver.launching import run_trial
from zerofit.autotuning.driver.record import Files, Record
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.findings import TrialSpec
from zerofit.autotuning.space import candidates_of, read_fixes
from zerofit.autotuning.trial import Trial
from zerofit.cli.launch import add_job_options, job_of

SCRIPT = str(Path(__file__).with_name("tuning_workloads.py"))
RANKS = 2
_TRIALS = TypeAdapter(list[Trial])


class Case(NamedTuple):
    fixes: str
    """They keep the space small enough to sweep."""
    limits_mib: tuple[int, ...]


CASES = {
    "gpt": Case("stage=1,3 offload_optimizer=none,nvme micro_batch=2,4,8 recomputation=0,1", (1000, 760, 630)),
    "convnet": Case("stage=0,3 offload_optimizer shared_memory recomputation=0,0.5,1", (800, 420)),
    "lora": Case("stage=1,3 offload_optimizer recomputation=0,1", (680, 490)),
}


def fixes_of(name: str) -> list[str]:
    return [*CASES[name].fixes.split(), "offload_param", "prefetch_units"]


def run(name: str, candidate: Candidate | None, timed_steps: int | None = None) -> Trial:
    add_job_options(parser := argparse.ArgumentParser())
    job = job_of(parser.parse_args(["-n", str(RANKS), SCRIPT, name]))
    trial = run_trial(job, TrialSpec(candidate, RANKS, timed_steps=timed_steps), 3600)
    if trial.result != "ok":
        raise SystemExit(f"{name}, {candidate}: {trial.cause}\n{trial.output}")
    print(f"{name}: {trial.candidate}: {trial.step_seconds:.3f} s, {trial.peak / MIB:.0f} MiB", flush=True)
    return trial


def sweep(name: str, file: Path) -> None:
    survey = run(name, None).findings.survey
    assert survey
    trials = [run(name, candidate) for candidate in candidates_of(survey, read_fixes(fixes_of(name)))]
    lean = [dataclasses.replace(t, findings=dataclasses.replace(t.findings, survey=None)) for t in trials]
    file.write_bytes(_TRIALS.dump_json(lean))


def tune(name: str, limit: int, folder: Path) -> Search:
    files, fixes = Files(folder / f"{name}-{limit // MIB}.json"), fixes_of(name)
    flags = [f"--output={files.config}", f"--memory-limit={limit // MIB}MiB", *(f"--fix={fix}" for fix in fixes)]
    subprocess.run([sys.executable, "-m", "zerofit", "autotune", "-n", str(RANKS), *flags, SCRIPT, name], check=True)
    return Search(TypeAdapter(Record).validate_json(files.record.read_bytes()).trials, read_fixes(fixes), limit)


def side_by_side(name: str, search: Search, candidates: list[Candidate]) -> list[list[float]]:
    def contend(place: int) -> list[float]:
        config = with_candidate(search.base, candidates[place], RANKS, str(Path.cwd()))
        job = {"ranks": RANKS, "device": "cpu", "workload": name, "config": config, "pipes": pipes}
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
    mine, *others = side_by_side(name, search, list(dict.fromkeys([chosen, *fitting[:3]])))
    against = max(statistics.median(map(operator.truediv, mine, theirs)) for theirs in (mine, *others))
    section = search.base.autotuning
    long_run = run(name, chosen, 10 * (section.start_profile_step + section.timed_steps) - section.start_profile_step)
    unseen = [(candidate, trial) for candidate, trial in swept.items() if candidate not in search.tried]
    memory_errors = [abs(search.memory.peak(c).mean / trial.peak - 1) for c, trial in unseen]
    time_errors = [abs(search.time.seconds(c).mean / trial.step_seconds - 1) for c, trial in unseen]
    as_timed = [abs(search.time.seconds(c).mean / statistics.median(trial.timing.steps) - 1) for c, trial in unseen]
    return [
        f"{name}, {search.limit // MIB} MiB",
        chosen,
        f"{len(search.trials)} of {len(swept)}",
        f"{against:.2f}",
        f"{long_run.peak / MIB:.0f}",
        *(f"{statistics.median(errors):.1%}" for errors in (memory_errors, time_errors, as_timed)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--reuse-sweep", action="store_true", help="if the folder has one")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks/autotuning"))
    options, rows = parser.parse_args(), []
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.only:
        if not ((file := options.output / f"sweep-{name}.json").exists() and options.reuse_sweep):
            sweep(name, file)
        swept = {trial.candidate: trial for trial in _TRIALS.validate_json(file.read_bytes()) if trial.candidate}
        for limit in CASES[name].limits_mib:
            rows.append(judge(name, tune(name, limit * MIB, options.output), swept))
            print(*rows[-1], sep=" | ", flush=True)
    header = "model, limit", "chosen", "launches", "step against the best", "peak in a long run, MiB"
    publish(options.output, "autotuning.md", table((*header, "memory error", "time error", "unscaled"), rows))


if __name__ == "__main__":
    main()
