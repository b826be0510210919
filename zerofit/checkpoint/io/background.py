"""Finishes a save on a thread, which talks to the other ranks' threads over connections of its own."""

import ctypes
import logging
import multiprocessing
import os
import sys
import threading
from multiprocessing.util import Finalize
from typing import Any

from zerofit.checkpoint.saving import CALL, Save
from zerofit.comm.link import Link
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.sequencer import Sequencer

_AFTER_OTHER_FINALIZERS = -1000
_log = logging.getLogger("zerofit")


def _exit_with_failure() -> None:
    """While the process is ending. Python has chosen its exit code by then, and no exception changes it."""
    if multiprocessing.parent_process():  # a forked child runs no exit handlers
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    # C's handlers run after Python's, so the script's own still run and its open files are flushed.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)


class Background:
    """Its last save's error goes to the next caller. If the process ends before there is one, it exits with 1."""

    def __init__(self, main_link: Link, main_control: Control) -> None:
        self._main_link, self._main_control = main_link, main_control
        self._link: Link | None = None
        self._finished: threading.Event | None = None
        self._error: Exception | None = None
        self._at_exit: Any = None

    def finish(self, save: Save) -> None:
        # One rank that stalled past the deadline has ended the link, which must not doom all later saves.
        if self._link and not self._main_control.all_true(CALL, not self._link.failure):
            self._close_link()
        link = self._link = self._link or Link(self._main_link.timeout)
        control, finished = Control(Sequencer(link)), threading.Event()

        def run() -> None:
            try:
                save.finish(control, "a save in the background")
            except Exception as error:
                self._error = error
                _log.error("zerofit: %s", error)
            finally:
                finished.set()

        # Not a daemon, so that it also finishes if the script ends or raises.
        threading.Thread(target=run, name="zerofit checkpoint", daemon=False).start()
        self._finished = finished
        # Unlike an `atexit` handler, this also runs in a rank that `multiprocessing` has forked.
        self._at_exit = Finalize(None, self._fail_the_process_if_unsaved, exitpriority=_AFTER_OTHER_FINALIZERS)

    def take_error(self) -> Exception | None:
        """Waits for the save. Its error has been logged, and is now the caller's to raise."""
        if self._finished:
            self._finished.wait()  # after Ctrl-C in a join, Python takes the thread for ended while it still writes
            self._at_exit.cancel()
        error, self._finished, self._error = self._error, None, None
        return error

    def wait(self) -> None:
        if error := self.take_error():
            raise error

    def _fail_the_process_if_unsaved(self) -> None:
        if self.take_error():
            _log.error("zerofit: the last checkpoint was not saved, so this process exits with code 1.")
            _exit_with_failure()

    def close(self) -> None:
        try:
            self.wait()
        finally:
            self._close_link()

    def _close_link(self) -> None:
        link, self._link = self._link, None
        if link:
            link.close()
