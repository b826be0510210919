"""Finishes a save on a thread, which talks to the other ranks' threads over connections of its own."""

import logging
import threading

from zerofit.checkpoint.saving import Save
from zerofit.comm.link import Link
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import Sequencer

_log = logging.getLogger("zerofit")


class Background:
    def __init__(self, main_link: Link) -> None:
        self._main_link = main_link
        self._link: Link | None = None
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def finish(self, save: Save) -> None:
        link = self._link = self._link or Link(self._main_link.timeout)
        control = Control(Sequencer(link))

        def run() -> None:
            try:
                save.finish(control, "a save in the background")
            except Exception as error:
                self._error = error
                _log.error("zerofit: %s", error)

        # Not a daemon, so that it also finishes if the script ends or raises.
        self._thread = threading.Thread(target=run, name="zerofit checkpoint", daemon=False)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error:
            raise error

    def close(self) -> None:
        try:
            self.wait()
        finally:
            link, self._link = self._link, None
            if link:
                link.close()
