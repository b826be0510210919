"""The flags of DeepSpeed's launcher that zerofit's lacks. Each is another name, is named as unused, or is refused."""

import argparse
import sys
from pathlib import Path
from typing import Any

from zerofit.cli import arguments

_TAKE_A_VALUE = ("--log_level", "--bind_core_list", "--venv_script")
_UNUSED = {
    "--no_ssh_check": "each host is checked over the connection that starts its workers",
    "--force_multi": "one host is launched as several are",
    "--log_level": "the launcher prints only problems",
    "--quiet -q": "the launcher prints only problems",
}
_REFUSED = {
    "--save_pid": "Take the launcher's own process id, such as the shell's $!: it passes signals on",
    "--bind_core_list": "Use --bind-cores-to-rank, and on one host start the launcher under taskset",
    "--venv_script": "Activate that environment here: each host runs this Python",
}


class _Answer(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _options: Any, _value: Any, flag: str | None = None) -> None:
        if self.const in _REFUSED:
            parser.error(f"{flag} is not offered. {_REFUSED[self.const]}.")
        print(f"{parser.prog}: {flag} is not needed here, since {_UNUSED[self.const]}.", file=sys.stderr)


def add_to(parser: argparse.ArgumentParser) -> None:
    hidden: dict[str, Any] = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
    parser.add_argument("--num_accelerators", dest="num_procs", type=arguments.count, **hidden)
    parser.add_argument("--enable_each_rank_log", dest="log_dir", type=Path, **hidden)
    for names in _UNUSED | _REFUSED:
        parser.add_argument(*names.split(), action=_Answer, const=names, nargs=int(names in _TAKE_A_VALUE), **hidden)
