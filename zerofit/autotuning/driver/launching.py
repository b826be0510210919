"""Runs one trial, an ordinary launch with a deadline, and judges what came of it."""

import dataclasses
import re
import time
from collections.abc import Callable

from zerofit.autotuning.findings import Findings, Listener, TrialSpec
from zerofit.autotuning.trial import Result, Trial
from zerofit.errors import ZerofitError, is_out_of_memory, size_text
from zerofit.launcher.job import Job
from zerofit.launcher.launch import launch
from zerofit.launcher.verdict import Outcome

_NO_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "DISABLED",
    "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    "NEPTUNE_MODE": "debug",
}
_KILLED = 128 + 9
_OF_THE_GPU = re.compile("CUDA|CUBLAS|CUDNN|HIP|on the device")
_REFUSAL = "does not fit"  # as the engine says it


class Interrupted(ZerofitError):
    def __init__(self, code: int) -> None:
        super().__init__("Interrupted. The same command goes on from the trials that have ended.")
        self.code = code


def with_flags(arguments: list[str], values: dict[str, int]) -> list[str]:
    """Each flag set to its value, in place if it is there."""
    arguments = list(arguments)
    for flag, value in values.items():
        places = [at for at, word in enumerate(arguments) if word.partition("=")[0] == flag]
        for at in reversed(places):
            if "=" in arguments[at]:
                arguments[at] = f"{flag}={value}"
            else:
                has_value = not "".join(arguments[at + 1 : at + 2]).startswith("--")  # a switch may stand alone
                arguments[at + 1 : at + 1 + has_value] = [str(value)]
        if not places:
            end = arguments.index("--") if "--" in arguments else len(arguments)
            arguments[end:end] = [flag, str(value)]
    return arguments


def _judge(spec: TrialSpec, outcome: Outcome, findings: Findings, peak: int) -> tuple[Result, str]:
    """By the exit and the findings. What a script prints means nothing."""
    if findings.timing and spec.memory_limit and peak > spec.memory_limit:
        return "out of memory", f"Its peak was {size_text(peak)}."
    explanation = outcome.explanation
    ran_out = (
        outcome.cause == "memory" or outcome.code == _KILLED or is_out_of_memory(explanation) or _REFUSAL in explanation
    )
    # A profile's experiments come after its timed steps, and may take more memory or time than those.
    if findings.timing and (findings.calibration or not spec.profile or ran_out or outcome.cause == "deadline"):
        return "ok", explanation
    if outcome.cause == "deadline":
        return "time-out", f"{explanation} It had made {findings.steps_made} steps. --trial-timeout sets the deadline."
    if ran_out:
        return "out of memory", explanation
    if outcome.code:
        return "error", explanation
    if not findings.survey:
        return (
            "error",
            "The script ended without making an engine that has an optimizer. It must call zerofit.initialize.",
        )
    return "error", (
        f"The script ended after {findings.steps_made} optimizer steps, before the trial was over. Let it "
        "train for longer, or lower autotuning.start_profile_step and end_profile_step."
    )


def run_trial(
    job: Job, spec: TrialSpec, deadline_seconds: float, on_progress: Callable[[str], None] | None = None
) -> Trial:
    listener, start = Listener(on_progress), time.monotonic()
    job = dataclasses.replace(
        job,
        variables=job.variables | _NO_TRACKERS | spec.as_variable(),
        max_restarts=0,
        save_seconds=3,
        deadline_seconds=deadline_seconds,
        memory_limit=spec.memory_limit or 0,
    )
    outcome = launch(job, listener)
    if outcome.cause == "signal":
        raise Interrupted(outcome.code or 1)
    if outcome.cause == "hosts":
        raise ZerofitError(outcome.explanation)
    findings = listener.findings
    peak = max(findings.timing.startup_peak, findings.timing.steady_peak) if findings.timing else outcome.memory
    candidate = spec.candidate or (findings.survey.candidate if findings.survey else None)
    if candidate and candidate.mesh.pipeline_stages > 1:  # it is only timed
        spec = dataclasses.replace(spec, profile=False)
    result, cause = _judge(spec, outcome, findings, peak)
    output = listener.tail.decode(errors="replace") if outcome.code or result != "ok" else ""
    on_gpus = findings.survey is not None and findings.survey.device == "cuda"
    filled_the_host = on_gpus and result == "out of memory" and not findings.timing and not _OF_THE_GPU.search(cause)
    seconds = time.monotonic() - start
    return Trial(
        candidate,
        spec.profile,
        result,
        cause,
        output,
        seconds,
        0 if filled_the_host else peak,
        findings,
        filled_the_host,
    )
