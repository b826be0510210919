"""What came of one launch. The fields' names are those of the trials file, so they cannot change."""

import statistics
from dataclasses import dataclass
from typing import Literal

from zerofit.autotuning.candidates import Candidate
from zerofit.autotuning.findings import Findings, Timing, at_pace

Result = Literal["ok", "out of memory", "error", "time-out"]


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
    def failed(self) -> bool:
        return self.result in ("error", "time-out")

    @property
    def timing(self) -> Timing:
        assert self.findings.timing
        return self.findings.timing

    @property
    def scaled_steps(self) -> list[float]:
        pairs = zip(self.timing.steps, self.timing.paces, strict=True)
        return [at_pace(seconds, pace, self.common_pace or pace, self.timing.busy) for seconds, pace in pairs]

    @property
    def step_seconds(self) -> float:
        return statistics.median(self.scaled_steps)
