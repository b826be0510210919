"""A process, with all that it starts, that cannot outlive its owner."""

import contextlib
import os
import signal
import subprocess
from typing import Any

# It leads the group, and kills it when its input ends: when the owner closes it, or dies in any way.
_KEEPER = ["/bin/sh", "-c", "trap '' HUP INT TERM USR1 USR2; echo; read _; kill -s KILL 0"]


class KeptProcess:
    def __init__(self, command: list[str], cores: set[int] | None = None, **options: Any) -> None:
        self._keeper = subprocess.Popen(_KEEPER, stdin=subprocess.PIPE, stdout=subprocess.PIPE, preexec_fn=os.setpgrp)
        assert self._keeper.stdout
        with self._keeper.stdout as ready:
            ready.readline()

        def prepare() -> None:
            os.setpgid(0, self._keeper.pid)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it asks for a save, and must not end one that cannot yet
            if cores:
                os.sched_setaffinity(0, cores)

        try:
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, preexec_fn=prepare, **options)
        except BaseException:
            self._end_group()
            raise

    def send_signal(self, number: int) -> None:
        """To the process alone: its data loader's workers are for it to stop."""
        self.process.send_signal(number)

    def _end_group(self) -> None:
        # The keeper has not been waited for yet, so its id cannot have passed to another group.
        if self._keeper.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._keeper.pid, signal.SIGKILL)
            self._keeper.communicate()

    def end(self) -> None:
        self._end_group()
        self.process.kill()  # in case it left the group
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that hangs in a driver must not spare the others
            self.process.wait(0.5)
