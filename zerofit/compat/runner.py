"""The `deepspeed` command."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"


def main(args: Sequence[str] | None = None) -> NoReturn:
    arguments = sys.argv[1:] if args is None else args
    os.execv(sys.executable, [sys.executable, "-m", "zerofit", "launch", "--as-deepspeed", *arguments])
