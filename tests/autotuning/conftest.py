import json
import os
import runpy
import sys
from pathlib import Path

import pytest

from tests.launcher.conftest import script  # noqa: F401
from tests.support.ranks import Raised, Ranks
from zerofit.autotuning.driver import launching
from zerofit.cli.main import main
from zerofit.launcher.verdict import Outcome


@pytest.fixture
def forked_launches(monkeypatch, tmp_path):
    """Trials run on two forked ranks, which have torch loaded already. Gives the jobs that were launched."""
    jobs = []

    def launch(job, sink):
        output, folder = tmp_path / f"output{len(jobs)}", Path.cwd()
        jobs.append(job)
        if job.log_dir:
            job.log_dir.mkdir(parents=True)

        def run(_rank):
            os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
            os.environ.update(job.variables)
            os.chdir(folder)
            sys.argv = [job.script, *job.arguments]
            runpy.run_path(job.script, run_name="__main__")

        ranks = Ranks(2, bare=True)
        raised = [each for each in ranks.attempt(run) if isinstance(each, Raised) and each.type != "Died"]
        ranks.close()
        sink("stdout", output.read_bytes() + "".join(each.traceback for each in raised[:1]).encode())
        return Outcome(1, f"{raised[0].type}: {raised[0].message}") if raised else Outcome(0)

    monkeypatch.setattr(launching, "launch", launch)
    return jobs


@pytest.fixture
def autotune(capfd):
    """In this process. Gives the exit code, the output and the errors."""

    def run(*arguments):
        return main(["autotune", *map(str, arguments)]), *capfd.readouterr()

    return run


def recorded_trials(name="best"):
    return json.loads(Path(f"{name}.trials.json").read_text())["trials"]
