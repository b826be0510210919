"""Runs a search: launches each trial that the search asks for, and keeps the record."""

import dataclasses
import math
import statistics
import time
from dataclasses import dataclass

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.choices import Fixes
from zerofit.autotuning.driver.batch_check import batch_problem
from zerofit.autotuning.driver.display import Display
from zerofit.autotuning.driver.launching import run_trial, with_flags
from zerofit.autotuning.driver.loss_check import Comparison, reference_of
from zerofit.autotuning.driver.record import Files, Record, digest, digests_of
from zerofit.autotuning.driver.search import Search
from zerofit.autotuning.findings import TrialSpec
from zerofit.autotuning.trial import Trial
from zerofit.config.tuning import RECOMPUTES
from zerofit.errors import ZerofitError, size_text
from zerofit.launcher.job import Job

_UNPREDICTED_SECONDS, _COMPILING_SECONDS = 3600, 900


@dataclass(frozen=True)
class Request:
    job: Job
    fixes: Fixes
    memory_limit: int | None = None
    swap_folder: str | None = None
    time_limit: float = math.inf
    trial_timeout: float | None = None

    def digest(self) -> str:
        """Of what decides the trials' results. A search may go on with more time, or on other such hosts."""
        job, slots = self.job, [host.slots for host in self.job.hosts]
        return digest(
            repr([job.script, job.arguments, job.variables, slots, self.fixes, self.memory_limit, self.swap_folder])
        )


def job_for(job: Job, search: Search, candidate: Candidate) -> Job:
    """With the flags that `arg_mappings` names."""
    mappings, batches = search.base.autotuning.arg_mappings or {}, search.survey.batches(candidate.mesh)
    values = candidate.batch_settings(batches)
    if search.survey.script_recomputes:  # otherwise the config alone decides
        values[RECOMPUTES] = candidate.recomputation > 0
    flags = {mappings[key]: value for key, value in values.items() if key in mappings}
    return dataclasses.replace(job, arguments=with_flags(job.arguments, flags))


def _why_the_base_failed(trial: Trial, limit: int | None) -> str:
    if trial.result != "out of memory":
        return f"{trial.output}The first trial, with the config as it stands, failed. {trial.cause}"
    over = f" That is already {size_text(trial.peak - limit)} over the limit." if limit and trial.peak > limit else ""
    return (
        f"Nothing fits: the script ran out of memory before zerofit.initialize. {trial.cause}{over} Raise "
        "--memory-limit, or build the model on the meta device."
    )


class Tuner:
    def __init__(self, request: Request, files: Files, display: Display) -> None:
        self._request, self._files, self._display = request, files, display
        self._ends_at = time.monotonic() + request.time_limit
        job = request.job
        names = [job.script, *(word.partition("=")[2] if word.startswith("-") else word for word in job.arguments)]
        self._record = Record(request=request.digest(), inputs=digests_of(names))

    def _search(self) -> Search:
        return Search(list(self._record.trials), self._request.fixes, self._request.memory_limit)

    def _resume(self) -> None:
        fresh = self._record
        self._record = self._files.unfinished(fresh.request) or fresh
        if self._record.trials and self._search().base.autotuning.overwrite:
            self._record = fresh
        if self._record.trials:
            self._display.say(f"Going on from the trials in {self._files.record}.")

    def _spec(self, search: Search | None, candidate: Candidate | None) -> TrialSpec:
        request = self._request
        return TrialSpec(
            candidate,
            batches=search.survey.batches(candidate.mesh) if search and candidate else 1,
            profile=not (search and search.is_calibrated),
            memory_limit=search.limit if search else request.memory_limit,
            swap_folder=request.swap_folder,
            fixes={name: None if values is None else list(values) for name, values in request.fixes.items()},
        )

    def _try(self, search: Search | None, candidate: Candidate | None) -> Trial | None:
        """None if the time limit came first."""
        job, number = self._request.job, len(self._record.trials) + 1
        seconds, peak, deadline = None, None, float(_UNPREDICTED_SECONDS)
        if search and candidate:
            job = job_for(job, search, candidate)
        if search and candidate and search.is_calibrated:
            seconds, peak = search.time.seconds(candidate).mean, int(search.memory.peak(candidate).mean)
            steps = search.base.autotuning.start_profile_step + search.base.autotuning.timed_steps
            deadline = (
                120 + 2 * max(trial.seconds for trial in search.trials if trial.findings.timing) + 4 * steps * seconds
            )
            deadline += _COMPILING_SECONDS * candidate.compile
        deadline, left = self._request.trial_timeout or deadline, self._ends_at - time.monotonic()
        if left <= 0:
            return None
        job = dataclasses.replace(job, log_dir=job.log_dir and job.log_dir / f"trial{number}")
        self._display.begin(self._record.trials, candidate, seconds, peak)
        trial = run_trial(job, self._spec(search, candidate), min(deadline, left), self._display.progress)
        if trial.result == "time-out" and left < deadline:
            return None
        return dataclasses.replace(trial, predicted_seconds=seconds, predicted_peak=peak)

    def _loss_problem(self, trial: Trial) -> str | None:
        reference = reference_of(self._record.trials)
        if not (reference and reference.candidate and trial.candidate and trial.result == "ok"):
            return None
        sizes = set(map(self._search().global_batch, (trial.candidate, reference.candidate)))
        return Comparison(trial, reference).problem if len(sizes) == 1 else None

    def _keep(self, trial: Trial) -> None:
        record, survey = self._record, trial.findings.survey
        if record.trials:  # the first trial's says it all
            trial = dataclasses.replace(trial, findings=dataclasses.replace(trial.findings, survey=None))
        elif survey:
            record.inputs |= digests_of([survey.source])
        if first := next((each for each in (*record.trials, trial) if each.findings.timing), None):
            trial = dataclasses.replace(trial, common_pace=statistics.median(first.timing.paces))
        fatal = batch_problem(trial, record.trials)
        if problem := fatal or self._loss_problem(trial):
            trial = dataclasses.replace(trial, result="error", cause=problem)
            if record.trials and trial.candidate and trial.candidate.mesh != self._search().survey.candidate.mesh:
                fatal = None  # the script may still follow the batch sizes on its own mesh
        elif not record.trials and (not survey or trial.failed):
            fatal = _why_the_base_failed(trial, self._request.memory_limit)
        record.trials.append(trial)
        record.finished = fatal is not None
        self._files.save(record)
        self._display.end(record.trials)
        if fatal:
            raise ZerofitError(fatal)

    def run(self) -> Search:
        self._files.check()
        self._resume()
        while True:
            search = self._search() if self._record.trials else None
            candidate = search.next() if search else None
            if search and not candidate:
                self._record.finished = True
                self._files.save(self._record)
                return search
            if trial := self._try(search, candidate):
                self._keep(trial)
            elif search and search.winner:
                self._display.say(
                    "The time limit has come. This is the best so far; the same command goes on from here."
                )
                return search
            else:
                raise ZerofitError("No trial had fitted when --time-limit came. Allow more time; the search goes on.")
