"""Runs scripts that were written for DeepSpeed. docs/migrating.md lists what is offered.

Nothing here loads torch until `deepspeed` is imported.
"""

import os
import sys

from zerofit.comm import slurm
from zerofit.compat import activation, alias
from zerofit.errors import ZerofitError
from zerofit.version import __version__

__all__ = ["install"]

# Hugging Face's libraries look for DeepSpeed as they are imported.
_MUST_COME_LATER = ("deepspeed", "transformers", "accelerate")
_ANNOUNCED = "_ZEROFIT_AS_DEEPSPEED"


def install() -> None:
    """Make `import deepspeed` give `zerofit.compat.deepspeed`, in this process. Call it before any other import."""
    if alias.is_served("deepspeed"):
        return
    if early := [name for name in _MUST_COME_LATER if name in sys.modules]:
        raise ZerofitError(
            f"zerofit.compat.install() comes too late: {early[0]} has been imported. Make it the script's first "
            "line, or put `zerofit as-deepspeed` before the command that starts it."
        )
    alias.serve("deepspeed")
    # Now, since Trainer takes a process without LOCAL_RANK for the only one. A lone task may yet spawn the ranks.
    if slurm.place().get("WORLD_SIZE") != "1":
        slurm.export_place()
    is_first = (os.environ.get("RANK") or "0") == "0"
    run = os.environ.get(activation.MARK) or os.environ.get("TORCHELASTIC_RUN_ID", "")
    if is_first and os.environ.get(_ANNOUNCED) != run:
        print(f"zerofit: `import deepspeed` gives zerofit {__version__}, not DeepSpeed.", file=sys.stderr)
    os.environ[_ANNOUNCED] = run  # for child processes, such as a data loader's workers
