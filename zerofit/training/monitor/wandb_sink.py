"""Weights & Biases. A run has one step counter, which drops what is logged behind it. In the script's run that counter
is the script's, so records only join its rows. Where that leaves no room for them, they get a run of their own."""

import functools
import json
import logging
import os
import subprocess
import sys
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from zerofit.config.monitors import WandbConfig
from zerofit.training.monitor import deepspeed_tags
from zerofit.training.monitor.sinks import MOST_WAITING, Record, Sink, Write, warn_of_failure

_WRITER = Path(__file__).with_name("wandb_writer.py")
_log = logging.getLogger("zerofit")


def _axis_of(record: Record) -> str:
    return "global_samples" if record and record.keys() <= deepspeed_tags.TAGS else "global_step"


@contextmanager
def _own_run(options: dict[str, Any]) -> Iterator[Write]:
    import wandb  # noqa: F401  (so that the warning names a missing package)

    # The script's service ends with the script, or at its `wandb.teardown()`.
    environment = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    command = [sys.executable, str(_WRITER)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, bufsize=1, env=environment) as writer:

        def send(line: object) -> None:
            print(json.dumps(line), file=writer.stdin)

        send(options)
        yield lambda step, record: send([_axis_of(record), record | {_axis_of(record): step}])
        send(None)  # a data loader's forked workers keep the pipe open
    if writer.returncode:
        raise ChildProcessError(f"Its process ended with code {writer.returncode}.")


class WandbSink:
    """It looks for the script's run at each record, since Trainer opens one only after `initialize`."""

    def __init__(self, section: WandbConfig) -> None:
        self._section, self._is_over = section, False
        self._options: dict[str, Any] = {"project": section.project, "entity": section.team, "group": section.group}
        self._own: Sink | None = None
        self._held: deque[tuple[int, Record]] = deque(maxlen=MOST_WAITING)
        """What the run of our own begins with, should there be one."""
        self._scripts_run: Any = None
        self._row_of: dict[str, int] = {}
        """By name, the row of the script's run that last got it."""
        self._displacing_steps: set[int] = set()
        """Those whose values replaced earlier ones, since the script had not moved on from that row."""

    def put(self, step: int, record: Record) -> None:
        if self._is_over:
            return
        try:
            if run := getattr(sys.modules.get("wandb"), "run", None):
                self._join_row(run, step, record)
        except Exception as error:
            self._is_over = True
            return warn_of_failure("wandb", error)
        self._held.append((step, record))
        # That happens once even where the script logs at every step, if it counts from 0.
        if not self._own and (not run or len(self._displacing_steps) > 1):
            if run:
                _log.warning(
                    "zerofit: the script's W&B run has too few rows for all records, so a second run gets them."
                )
            self._own = Sink("wandb", functools.partial(_own_run, self._options))
        while self._own and self._held:
            self._own.put(*self._held.popleft())

    def _join_row(self, run: Any, step: int, record: Record) -> None:
        """On the caller's thread, so that it is in order with the script's own `log` and `finish`."""
        if run is not self._scripts_run:
            self._scripts_run, self._row_of = run, {}
            self._options = self._options_beside(run)
        if run.disabled:
            return
        # With a prefix, or they would replace the script's own "loss" in that row.
        axis = f"zerofit/{_axis_of(record)}"
        values = {name if name in deepspeed_tags.TAGS else f"zerofit/{name}": value for name, value in record.items()}
        for name in values.keys() - self._row_of.keys():
            run.define_metric(name, step_metric=axis, step_sync=False)
        is_shared = run.settings.mode == "shared"  # among processes; such a run has no step counter to take
        row = 0 if is_shared else run.step
        if not (is_shared or self._own) and any(self._row_of.get(f"zerofit/{name}") == row for name in record):
            self._displacing_steps.add(step)
        self._row_of |= dict.fromkeys(values, row)
        run.log(values | {axis: step}, commit=is_shared)

    def _options_beside(self, run: Any) -> dict[str, Any]:
        """For a second run, which goes where the script's goes unless the config says otherwise."""
        section = self._section
        return {
            "project": section.project if "project" in section.model_fields_set else run.project,
            "entity": section.team or run.entity or None,
            "group": section.group or run.group or None,
            "name": f"{run.name or run.id}-monitor",
            "mode": run.settings.mode,
            "dir": run.settings.root_dir,
            # WANDB_RUN_ID and WANDB_RESUME are meant for the script's.
            "id": uuid.uuid4().hex,
            "resume": "never",
        }

    def close(self) -> None:
        self._is_over = True
        if self._own:
            self._own.close()
