"""`zerofit as-deepspeed COMMAND...`: runs any command with the layer for DeepSpeed's scripts in all its processes."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from zerofit.compat import activation
from zerofit.errors import ZerofitError

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def add_to(commands: Any) -> None:
    text = "run a command so that `import deepspeed` gives zerofit, in it and in every process that it starts"
    parser = commands.add_parser("as-deepspeed", help=text, description=text)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as llamafactory-cli train ..."
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ZerofitError("zerofit as-deepspeed: name a command, as in `zerofit as-deepspeed torchrun train.py`.")
    with tempfile.TemporaryDirectory(prefix="zerofit-") as name:
        folder = Path(name)
        _write_deepspeed_command(folder / "deepspeed")
        variables = activation.for_all_processes(os.environ.get("PYTHONPATH"), folder / "used")
        variables["PATH"] = os.pathsep.join([name, os.environ.get("PATH", os.defpath)])
        code = _wait_for(command, os.environ | variables)
        if not code and not (folder / "used").exists():
            print(
                f"zerofit as-deepspeed: {command[0]} has ended, and no process on this host called "
                "deepspeed.initialize. If it was to train, it did so without zerofit, or not at all: give it a "
                "DeepSpeed config, and start it in its distributed mode.",
                file=sys.stderr,
            )
    return code if code >= 0 else 128 - code


def _write_deepspeed_command(path: Path) -> None:
    """For shell scripts and tools that run it."""
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m zerofit launch --as-deepspeed "$@"\n')
    path.chmod(0o755)


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    started: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, _frame: Any) -> None:
        if not started:
            sys.exit(128 + number)
        if number != signal.SIGINT or not _is_in_foreground():
            started[0].send_signal(number)

    for number in _PASSED_ON:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup, which the command must inherit
            signal.signal(number, pass_on)
    try:
        started.append(subprocess.Popen(command, env=environment, close_fds=False))
    except OSError as error:
        advice = f"Put `python` before {command[0]}." if command[0].endswith(".py") else "Check its name and PATH."
        raise ZerofitError(f"zerofit as-deepspeed: {command[0]} cannot be run ({error.strerror}). {advice}") from None
    return started[0].wait()


def _is_in_foreground() -> bool:
    """Of a terminal, whose Ctrl-C has then reached the command as well. A second one would cut its save short."""
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:  # there is none
        return False
