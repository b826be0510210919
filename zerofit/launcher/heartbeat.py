"""A worker's side of the watch for stalls: it reports its steps, and shows its stack when asked."""

import contextlib
import faulthandler
import os
import signal

# By default it is ignored, so it does no harm to a program that knows nothing of zerofit.
STACK_SIGNAL = signal.SIGURG
_VARIABLE = "_ZEROFIT_HEARTBEAT"


def variable_for(descriptor: int) -> dict[str, str]:
    return {_VARIABLE: f"{descriptor} {os.fstat(descriptor).st_ino}"}


def show_stack_on_request() -> None:
    if _VARIABLE in os.environ:
        # Reading the stacks of other threads while they run can crash a job that was only quiet.
        faulthandler.register(STACK_SIGNAL, 2, all_threads=False, chain=True)


def report_step(_engine: object) -> None:
    descriptor, _, inode = os.environ.get(_VARIABLE, "").partition(" ")
    with contextlib.suppress(OSError):
        # A child process has the variable, but its descriptor of that number may be another file.
        if inode and os.fstat(int(descriptor)).st_ino == int(inode):
            os.write(int(descriptor), b".")
