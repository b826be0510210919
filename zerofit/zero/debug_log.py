"""With ZEROFIT_DEBUG=1, each rank says on stderr what happens to each unit."""

import os
import sys


class DebugLog:
    def __init__(self, rank: int, engine: int) -> None:
        self._is_on = os.environ.get("ZEROFIT_DEBUG", "0") not in ("", "0")
        self._prefix = f"zerofit debug: rank {rank}, engine {engine}"

    def write(self, subject: str, event: str) -> None:
        if self._is_on:
            # Not through `logging`, whose level a trainer may set. One write, so that ranks' lines do not mix.
            sys.stderr.write(f"{self._prefix}: {subject}: {event}\n")
