"""A program that logs the lines of its input to a new W&B run. It is run by its path, and so loads no torch.

In the script's process, `wandb.init` would give the script this run in place of a new one.
"""

import itertools
import json
import signal
import sys


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # the script has last records to send after these
        signal.signal(number, signal.SIG_IGN)
    import wandb

    with wandb.init(**json.loads(sys.stdin.readline())) as run:
        known: set[str] = set()
        for axis, values in itertools.takewhile(bool, map(json.loads, sys.stdin)):
            # W&B's own step drops whatever does not move forward, as after a rewind.
            for name in values.keys() - known - {axis}:
                run.define_metric(name, step_metric=axis)
            known.update(values)
            run.log(values)


if __name__ == "__main__":
    main()
