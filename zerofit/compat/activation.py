"""The variables through which other processes come to have the layer. startup/sitecustomize.py reads them."""

import contextlib
import os
from pathlib import Path

_STARTUP_FOLDER = Path(__file__).absolute().parent / "startup"
MARK = "_ZEROFIT_AS_DEEPSPEED_MARK"


def for_workers(python_path: str | None) -> dict[str, str]:
    """It is active in each process that has a LOCAL_RANK."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), python_path]))}


def for_all_processes(python_path: str | None, mark: Path) -> dict[str, str]:
    """The first engine leaves a file at `mark`."""
    return for_workers(python_path) | {MARK: str(mark)}


def leave_mark() -> None:
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[MARK]).touch()
