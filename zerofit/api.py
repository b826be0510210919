"""`zerofit.initialize`: builds the engine, and attaches what the config asks for."""

import os
from pathlib import Path

from torch import nn

from zerofit.autotuning.findings import TrialSpec
from zerofit.config import ConfigSource
from zerofit.config.overriding import load_with_override
from zerofit.engine import Engine, OptimizerSource, SchedulerSource, build_engine
from zerofit.launcher import heartbeat
from zerofit.training.monitor import Monitor


def initialize(
    model: nn.Module,
    config: ConfigSource,
    *,
    optimizer: OptimizerSource = None,
    lr_scheduler: SchedulerSource = None,
    weights: str | os.PathLike[str] | None = None,
) -> Engine:
    """Shard `model` across the ranks of this job, starting from rank 0's weights. Call it on every rank.

    Args:
        model: Its parameters move to this rank's device, and keep their identity and names.
        config: A dict, a Config, or the path of a JSON or Hjson file.
        optimizer: One over the model's parameters, a list of such, or a function from the trainable ones to either.
        lr_scheduler: A scheduler, or a function from the optimizer to one. The engine steps it.
        weights: A Hugging Face folder, or a safetensors or .bin file. The model may be on the meta device.
    """
    loaded, probe = load_with_override(config), None
    if spec := TrialSpec.received():  # this process is a trial of `zerofit autotune`
        from zerofit.autotuning.worker.probe import Probe

        probe = Probe(spec, loaded)
    engine = build_engine(
        model,
        probe.config if probe else loaded,
        optimizer,
        lr_scheduler,
        None if weights is None else Path(weights),
        probe.inspect if probe else None,
    )
    engine.add_step_observer(heartbeat.report_step)
    engine.monitor = Monitor(engine)
    if probe:
        probe.attach(engine)
    return engine
