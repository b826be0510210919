"""The sections that say what is measured, and where it is written."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from zerofit.config.section import BadKey, Count, Positive, Section, Whole, hint


class MonitorConfig(Section):
    enabled: bool = Field(False, description="Measure even without a sink, for `engine.monitor.latest`.")
    every_steps: Count = Field(10, description="Steps from one record to the next.")
    peak_tflops: Positive | None = Field(
        None, description="One device's peak, for MFU; known for common GPUs in 16 bits. It turns on counting FLOPs."
    )
    trace_steps: tuple[Count, Count] | None = Field(
        None, description="The first and the last step of a torch.profiler trace."
    )
    trace_path: str = Field("traces", min_length=1, description="The folder for it.")
    trace_ranks: tuple[Whole, ...] = Field((0,), description="The ranks that record one.")

    @model_validator(mode="after")
    def _trace_has_steps(self) -> "MonitorConfig":
        if self.trace_steps and self.trace_steps[0] > self.trace_steps[1]:
            raise BadKey("trace_steps", self.trace_steps, "Put the first step first.")
        if (self.trace_path, self.trace_ranks) != ("traces", (0,)):
            self.require("trace_steps")
        return self


class FileSinkConfig(Section):
    enabled: bool = Field(False, description="Rank 0 writes each record.")
    output_path: str = Field("", description="The folder; by default the working folder.")
    job_name: str = Field("DeepSpeedJobName", description="A folder inside it, for this run.")


class WandbConfig(Section):
    enabled: bool = Field(False, description="Rank 0 logs each record to the script's run, or to a new one.")
    project: str = Field("deepspeed", description="Of a new run.")
    team: str | None = Field(None, description="Of a new run: its entity.")
    group: str | None = Field(None, description="Of a new run.")


class FlopsConfig(Section):
    enabled: bool = Field(False, description="Count the FLOPs of one step, uncompiled, and report them.")
    profile_step: Whole = Field(1, description="That step; in a run that resumes later, its first.")
    detailed: bool = Field(True, description="List the dearest modules at each depth.")
    module_depth: Annotated[int, Field(ge=-1)] = Field(-1, description="The deepest level listed; -1 is all.")
    top_modules: Count = Field(1, description="Classes of modules listed for each level.")
    output_file: str | None = Field(None, description="For the report; by default it is printed.")
    recompute_fwd_factor: Any = hint("Recomputation is seen, and left out of the count.")
