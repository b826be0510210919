"""`zerofit launch`."""

import argparse
import sys
from pathlib import Path
from typing import Any

from zerofit.cli import arguments
from zerofit.errors import ZerofitError


def add_to(commands: Any) -> None:
    parser = commands.add_parser(
        "launch",
        help="run a training script on several processes",
        description="Run a training script on several processes of this host. All after SCRIPT goes to the script.",
        usage="zerofit launch [options] SCRIPT [arguments ...]",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--num-procs",
        "--num_procs",
        "-n",
        type=arguments.count,
        metavar="N",
        help="processes to start (default: one for each GPU, or one if there is none)",
    )
    parser.add_argument(
        "--master-port",
        "--master_port",
        type=arguments.port,
        default=0,
        metavar="PORT",
        help="where the ranks meet (default: a free port)",
    )
    parser.add_argument("--module", "-m", action="store_true", help="SCRIPT is a module, as for `python -m`")
    # One list, because argparse would drop a `--` that follows a positional of its own.
    parser.add_argument("script", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    from zerofit.launcher.launch import launch
    from zerofit.launcher.resources import count_gpus

    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise ZerofitError("zerofit launch: name a script, as in `zerofit launch --num-procs 2 train.py`.")
    if not options.module and not Path(words[0]).exists():
        raise ZerofitError(f"zerofit launch: there is no file {words[0]}. Check the path, or add --module.")
    command = [sys.executable, "-m" if options.module else "--", *words]
    outcome = launch(command, options.num_procs or count_gpus() or 1, master_port=options.master_port)
    if outcome.explanation:
        print(f"zerofit launch: {outcome.explanation}", file=sys.stderr)
    return outcome.code
