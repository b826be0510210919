"""One trial: an ordinary launch with a deadline, and what came of it."""

import dataclasses
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Findings, Listener, Order, Timing, at_pace
from zerofit.errors import ZerofitError, is_out_of_memory, size_text
from zerofit.launcher.job import Job
from zerofit.launcher.launch import launch
from zerofit.launcher.verdict import Outcome

Result = Literal["ok", "out of memory", "error", "time-out"]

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


@dataclass(frozen=True)
class Trial:
    candidate: Candidate | None
    """None if the base did not get as far as `initialize`."""
    is_profile: bool
    result: Result
    cause: str
    output: str
    """The end of it, if the trial failed."""
    seconds: float
    peak: int
    """In bytes; of a trial that was stopped, what it had by then."""
    findings: Findings
    filled_the_host: bool = False
    """It ran out of memory, but not of the GPU's, which is what the limit and the model are about."""
    common_pace: float | None = None
    """The machine's pace at which all trials of a search are compared."""
    predicted_seconds: float | None = None
    predicted_peak: int | None = None
    """Both from before it ran."""

    @property
    def timing(self) -> Timing:
        assert self.findings.timing
        return self.findings.timing

    @property
    def scaled_steps(self) -> list[float]:
        pairs = zip(self.timing.steps, self.timing.paces, strict=True)
        return [at_pace(seconds, pace, self.common_pace or pace) for seconds, pace in pairs]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.scaled_steps)


def with_flags(arguments: list[str], values: dict[str, int]) -> list[str]:
    """Each flag set to its value, in place if it is there."""
    arguments = list(arguments)
    for flag, value in values.items():
        places = [at for at, word in enumerate(arguments) if word.partition("=")[0] == flag]
        for at in places:
            if "=" in arguments[at]:
                arguments[at] = f"{flag}={value}"
            else:
                arguments[at + 1 : at + 2] = [str(value)]
        if not places:
            end = arguments.index("--") if "--" in arguments else len(arguments)
            arguments[end:end] = [flag, str(value)]
    return arguments


def _judge(order: Order, outcome: Outcome, findings: Findings, peak: int) -> tuple[Result, str]:
    """By the exit and the findings. What a script prints means nothing."""
    if findings.timing and order.memory_limit and peak > order.memory_limit:
        return "out of memory", f"Its peak was {size_text(peak)}."
    explanation = outcome.explanation
    ran_out = (
        outcome.cause == "memory" or outcome.code == _KILLED or is_out_of_memory(explanation) or _REFUSAL in explanation
    )
    # A profile's experiments come after its timed steps, and may take more memory or time than those.
    if findings.timing and (findings.calibration or not order.profile or ran_out or outcome.cause == "deadline"):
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
    job: Job, order: Order, deadline_seconds: float, on_progress: Callable[[str], None] | None = None
) -> Trial:
    listener, start = Listener(on_progress), time.monotonic()
    job = dataclasses.replace(
        job,
        variables=job.variables | _NO_TRACKERS | order.as_variable(),
        max_restarts=0,
        save_seconds=3,
        deadline_seconds=deadline_seconds,
        memory_limit=order.memory_limit or 0,
    )
    outcome = launch(job, listener)
    if outcome.cause == "signal":
        raise Interrupted(outcome.code or 1)
    if outcome.cause == "hosts":
        raise ZerofitError(outcome.explanation)
    findings = listener.findings
    peak = max(findings.timing.startup_peak, findings.timing.steady_peak) if findings.timing else outcome.memory
    result, cause = _judge(order, outcome, findings, peak)
    candidate = order.candidate or (findings.survey.candidate if findings.survey else None)
    output = listener.tail.decode(errors="replace") if outcome.code or result != "ok" else ""
    on_gpus = findings.survey is not None and findings.survey.device == "cuda"
    filled_the_host = on_gpus and result == "out of memory" and not findings.timing and not _OF_THE_GPU.search(cause)
    seconds = time.monotonic() - start
    return Trial(
        candidate,
        order.profile,
        result,
        cause,
        output,
        seconds,
        0 if filled_the_host else peak,
        findings,
        filled_the_host,
    )
