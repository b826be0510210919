"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from zerofit.cli import as_deepspeed, autotune, checkpoint, config, doctor, launch, plan
from zerofit.errors import ZerofitError
from zerofit.version import __version__


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="zerofit", description="Train PyTorch models with ZeRO sharding.")
    parser.add_argument("--version", action="version", version=f"zerofit {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (launch, as_deepspeed, autotune, plan, config, checkpoint, doctor):
        command.add_to(commands)
    options = parser.parse_args(arguments)
    try:
        run = autotune.run_as_deepspeed_does if getattr(options, "autotuning", None) else options.run
        return int(run(options))
    except ZerofitError as error:
        print(error, file=sys.stderr)
        return 1
    except BrokenPipeError:  # as after `| head`
        return 141
