"""`zerofit autotune`."""

import argparse
import dataclasses
import json
import math
import re
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zerofit.cli import arguments, launch
from zerofit.errors import ZerofitError

if TYPE_CHECKING:
    from zerofit.autotuning.driver.record import Files
    from zerofit.autotuning.driver.search import Search
    from zerofit.launcher.job import Job

_DEEPSPEEDS_NAME = "ds_config_optimal.json"
_SECRET = re.compile(r"(--env=[^=]*(?:TOKEN|KEY|SECRET|PASS|CREDENTIAL)[^=]*)=.*", re.IGNORECASE | re.DOTALL)


def _add_tuning_options(parser: argparse.ArgumentParser) -> None:
    add, duration = launch.adder(parser.add_argument_group("the search"), []), {"type": arguments.duration}
    add("--output -o", "for the best config (default: best.json)", "FILE", type=Path, default=Path("best.json"))
    add(
        "--memory-limit",
        "for each rank, as in 40GiB (default: what is free, less a margin)",
        "SIZE",
        type=arguments.size,
    )
    add(
        "--fix",
        "keep a setting as it is, or to some values: stage, or stage=2,3",
        "KEY[=VALUES]",
        action="append",
        default=[],
    )
    add("--nvme-path", "the folder for disk offload (default: the config's, else the working folder)", "DIR")
    add("--time-limit", "then end with the best so far, as in 10m", "TIME", default=math.inf, **duration)
    add("--trial-timeout", "for each trial (default: 1h for a profile, then from the prediction)", "TIME", **duration)
    add("--run", "then train with the winner", dest="then_train")


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "autotune",
        help="find the fastest config that fits",
        description="Find the fastest config that fits, by a few short runs of an unmodified training script.",
        usage="zerofit autotune [options] SCRIPT [arguments ...]",
        allow_abbrev=False,
    )
    _add_tuning_options(parser)
    launch.add_job_options(parser)
    parser.set_defaults(run=_run)


def run_as_deepspeed_does(options: argparse.Namespace) -> int:
    """`zerofit launch --autotuning tune|run`."""
    _add_tuning_options(parser := argparse.ArgumentParser())
    flags = ["--output", f"autotuning_results/{_DEEPSPEEDS_NAME}", *["--run"] * (options.autotuning == "run")]
    return _run(parser.parse_args(flags, options))


def _command(options: argparse.Namespace, job: "Job", config: Path) -> str:
    """A secret is left for the command to take from its environment."""
    flags = [_SECRET.sub(r"\1", flag) for flag in launch.job_flags(options)]
    script = ["--"] * job.script.startswith("-") + [job.script]
    return shlex.join(["zerofit", "launch", *flags, f"--config={config}", *script, *job.arguments])


def _publish(search: "Search", options: argparse.Namespace, job: "Job", files: "Files") -> "Job":
    """Gives the job that trains with the winner."""
    from zerofit.autotuning.driver.record import write_whole
    from zerofit.autotuning.driver.tuner import job_for
    from zerofit.autotuning.report import conclusion
    from zerofit.autotuning.report.page import report
    from zerofit.autotuning.settings import TUNED_KEYS
    from zerofit.config import overriding
    from zerofit.config.loading import load_config, settings_of

    if not search.winner or not search.winner.candidate:
        write_whole(files.report, report(search, ""))
        raise ZerofitError(f"{conclusion.why_nothing_won(search)} See {files.report}.")
    job = job_for(job, search, search.winner.candidate)
    best, for_launch = conclusion.best_settings(search), files.config
    # Another engine must not get this one's optimizer, and Trainer's own flags must go on filling in the rest.
    if conclusion.has_other_engines(search) or options.as_deepspeed:
        kept, for_launch = (
            {*TUNED_KEYS, *(settings_of(load_config(options.config)) if options.config else ())},
            files.sections,
        )
        write_whole(for_launch, json.dumps({key: best[key] for key in best if key in kept}, indent=2) + "\n")
    command, settings = _command(options, job, for_launch), json.dumps(best, indent=2) + "\n"
    write_whole(files.config, settings)
    write_whole(files.command, f"#!/bin/sh\ncd {shlex.quote(str(Path.cwd()))} &&\n{command}\n")
    write_whole(files.report, report(search, command))
    if folder := search.base.autotuning.results_dir:
        write_whole(Path(folder).expanduser() / _DEEPSPEEDS_NAME, settings)
    print(f"\nBest: {search.winner.candidate}", conclusion.headline(search), *conclusion.caveats(search), sep="\n")
    print(
        f"Wrote {files.config}, {files.command}, {files.report} and {files.record}. To train:\n\n    {command}\n",
        flush=True,
    )
    return dataclasses.replace(job, variables=job.variables | overriding.variable_for(for_launch))


def _tune(options: argparse.Namespace) -> int:
    from zerofit.autotuning.choices import read_fixes
    from zerofit.autotuning.driver.display import Display
    from zerofit.autotuning.driver.record import Files
    from zerofit.autotuning.driver.tuner import Request, Tuner
    from zerofit.launcher.launch import dry_run

    if options.no_ssh:
        raise ZerofitError("one tuner must start all hosts, so --no-ssh cannot work. Use a hostfile, or SLURM.")
    job, files = launch.job_of(options), Files(options.output)
    limits = options.memory_limit, options.nvme_path, options.time_limit, options.trial_timeout
    request = Request(job, read_fixes(options.fix), *limits)
    if options.dry_run:
        print(dry_run(job))
        return 0
    with Display() as display:
        search = Tuner(request, files, display).run()
    winner = _publish(search, options, job, files)
    return launch.run_job(winner) if options.then_train else 0


def _run(options: argparse.Namespace) -> int:
    from zerofit.autotuning.driver.launching import Interrupted

    try:
        return _tune(options)
    except (ZerofitError, KeyboardInterrupt) as caught:
        error = caught if isinstance(caught, ZerofitError) else Interrupted(130)
        print(f"zerofit autotune: {error}", file=sys.stderr)
        return error.code if isinstance(error, Interrupted) else 1
