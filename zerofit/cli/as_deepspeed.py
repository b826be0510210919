"""`zerofit as-deepspeed COMMAND...`: runs any command with the layer for DeepSpeed's scripts in all its processes."""

import argparse
import fcntl
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NoReturn

from zerofit.compat import activation
from zerofit.errors import ZerofitError

_UNUSED = (
    "zerofit as-deepspeed: {} has ended, and no process on this host called deepspeed.initialize. If it was to train, "
    "it did so without zerofit, or not at all: give it a DeepSpeed config, and start it in its distributed mode."
)
_AT_THE_END = 'exec 3<&0; { read -r line <&3; [ -e "$1/used" ] || printf "%s\\n" "$2" >&2; rm -r "$1"; } &'
# Above those that shell scripts use for their own ends.
_FIRST_DESCRIPTOR = 200


def add_to(commands: Any) -> None:
    text = "run a command so that `import deepspeed` gives zerofit, in it and in every process that it starts"
    parser = commands.add_parser("as-deepspeed", help=text, description=text)
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as llamafactory-cli train ..."
    )
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> NoReturn:
    """The command takes this process's place, so its signals and its exit status are as without zerofit."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise ZerofitError("zerofit as-deepspeed: name a command, as in `zerofit as-deepspeed torchrun train.py`.")
    folder = Path(tempfile.mkdtemp(prefix="zerofit-"))
    _write_deepspeed_command(folder / "deepspeed")
    variables = activation.for_all_processes(os.environ.get("PYTHONPATH"), folder / "used")
    variables["PATH"] = os.pathsep.join([str(folder), os.environ.get("PATH", os.defpath)])
    _tidy_up_at_the_end(folder, command[0])
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and the command would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, os.environ | variables)
    except OSError as error:
        (folder / "used").touch()  # this error says enough
        advice = f"Put `python` before {command[0]}." if command[0].endswith(".py") else "Check its name and PATH."
        raise ZerofitError(f"zerofit as-deepspeed: {command[0]} cannot be run ({error.strerror}). {advice}") from None


def _write_deepspeed_command(path: Path) -> None:
    """For shell scripts and tools that run it."""
    path.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m zerofit launch --as-deepspeed "$@"\n')
    path.chmod(0o755)


def _tidy_up_at_the_end(folder: Path, name: str) -> None:
    """A shell waits for the end of a pipe that the command inherits. It is not its child, nor in its group."""
    read_end, write_end = os.pipe()
    words = ["/bin/sh", "-c", _AT_THE_END, "sh", str(folder), _UNUSED.format(name)]
    subprocess.run(words, stdin=read_end, stdout=subprocess.DEVNULL, start_new_session=True, check=True)
    fcntl.fcntl(write_end, fcntl.F_DUPFD, _FIRST_DESCRIPTOR)
