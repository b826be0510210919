"""Saves as the config's `checkpoint` section says: every so many steps, and on a signal."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from zerofit.checkpoint.format import folders
from zerofit.checkpoint.io.claims import Claim, new_serial
from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.io.files import make_folder
from zerofit.checkpoint.io.staged_files import open_atomically
from zerofit.comm.ordering.control import Control
from zerofit.comm.ordering.signals import never_deferred
from zerofit.comm.world import START_UP
from zerofit.config.checkpoint import CheckpointConfig
from zerofit.engine.checkpointing.checkpoints import Checkpoints
from zerofit.errors import CheckpointError

_log = logging.getLogger("zerofit")


def outlive_sigterm(initialize: Callable[[int], None] | None, worker: int) -> None:
    """In a loader's worker. torchrun and SLURM signal it too, and its death would end the step before the save."""
    parent = multiprocessing.parent_process()

    def obey_only_the_parent() -> None:
        while parent and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1})
        threading.Thread(target=obey_only_the_parent, daemon=True).start()
    if initialize:
        initialize(worker)


class Autosave:
    _owner_of_signals: ClassVar["Autosave | None"] = None

    def __init__(self, control: Control, rank: int, section: CheckpointConfig, checkpoints: Checkpoints) -> None:
        assert section.dir
        self._control, self._rank = control, rank
        self._every, self._checkpoints = section.every_steps, checkpoints
        self._directory = Path(section.dir).expanduser().absolute()
        self._received: set[int] = set()
        self._earlier_handlers: dict[int, Any] = {}
        self._pid: int | None = os.getpid()
        # torchrun counts only a node's own failures, so the nodes that were restarted along with it still have 0.
        is_restart = not control.all_true(START_UP, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0")
        self._take_directory(section.auto_resume, is_restart)
        if section.auto_resume or is_restart:
            checkpoints.resume(self._directory)
        Autosave._owner_of_signals = self
        if threading.current_thread() is not threading.main_thread():
            _log.warning("zerofit: a signal will not save a checkpoint, since the engine is not on the main thread.")
            return
        for number in (signal.SIGTERM, signal.SIGUSR1):
            self._earlier_handlers[number] = signal.signal(number, self._note)

    def _take_directory(self, auto_resume: bool, is_restart: bool) -> None:
        control, unusable = self._control, checkpoint_error("checkpoint.dir cannot be used.")
        # A job that its launcher has restarted is the same run, but the folder may be the reason why it failed.
        note, run = self._directory / ".zerofit-run", os.environ.get("TORCHELASTIC_RUN_ID")
        with control.raising_on_all_ranks(START_UP, unusable):
            self._check()
            has_our_note = is_restart and note.exists() and note.read_text() == run
        if not control.all_true(START_UP, not has_our_note) or auto_resume:
            return
        with control.raising_on_all_ranks(START_UP, unusable):
            if earlier := folders.newest_first(self._directory):
                if run == "none":  # every static torchrun has this id, and a restart would take the note for its own
                    note.unlink(missing_ok=True)
                raise CheckpointError(
                    f"{self._directory} holds another run's {earlier[0].name}, which this one would overwrite. Add "
                    '"auto_resume": true to go on from it, or name another folder.'
                )
        with control.raising_on_all_ranks(START_UP, unusable):
            if run and not self._rank:
                with open_atomically(note) as file:
                    file.write(run.encode())

    def _check(self) -> None:
        if Autosave._owner_of_signals:
            raise CheckpointError(
                "Another engine already saves automatically, and two would not be saved at the same step. Destroy "
                "that one first, or leave checkpoint.dir out and call save_checkpoint() on each."
            )
        self._checkpoints.check_can_save()
        make_folder(self._directory)
        Claim(self._directory, "writing", new_serial()).release()  # to see that it can be written

    @never_deferred
    def _note(self, number: int, _frame: Any) -> None:
        if os.getpid() == self._pid:
            self._received.add(number)
        else:  # a forked child, or an engine that has been destroyed
            self._pass_on(number)

    def after_step(self, global_steps: int) -> None:
        # A signal may have reached only some ranks, and all must save at the same step.
        replies = self._control.all_gather("engine.step()", sorted(self._received))
        received = sorted({number for numbers in replies.values() for number in numbers})
        if received:
            self._save_on(received, global_steps)
        elif self._every and not global_steps % self._every:
            self._checkpoints.save(self._directory)

    def _save_on(self, signals: list[int], global_steps: int) -> None:
        earlier = self._checkpoints.background.take_error()
        self._checkpoints.save(self._directory, background=False)
        self._received -= set(signals)
        for number in signals:
            if not self._rank:
                _log.warning("zerofit: saved step %s on %s.", global_steps, signal.Signals(number).name)
            self._pass_on(number)
        if earlier:  # a process that exits on the signal has logged it, and keeps the exit code that says why
            raise CheckpointError(
                f"Step {global_steps} was saved, but the save in the background before it failed. {earlier}"
            ) from earlier

    def _pass_on(self, number: int) -> None:
        handler = self._earlier_handlers.get(number, signal.SIG_DFL)
        if callable(handler):
            handler(number, None)
        elif number == signal.SIGTERM and handler != signal.SIG_IGN:
            raise SystemExit(128 + number)

    def close(self) -> None:
        self._pid = Autosave._owner_of_signals = None
        for number, handler in self._earlier_handlers.items():
            if signal.getsignal(number) == self._note and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if signal.SIGTERM in self._received:
            self._received.clear()
            self._pass_on(signal.SIGTERM)
