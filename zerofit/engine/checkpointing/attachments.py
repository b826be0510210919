"""Gives each per-parameter state and each named state its part of the last checkpoint, whichever came first."""

import logging
from contextlib import AbstractContextManager

import torch

from zerofit.checkpoint.io.failures import checkpoint_error
from zerofit.checkpoint.state.attachments import SavedAttachments, Stateful
from zerofit.errors import ZerofitError, some_of
from zerofit.zero.state.sharded_state import BUILT_IN_KINDS, ShardedState

_log = logging.getLogger("zerofit")


class Attachments:
    def __init__(self, state: ShardedState) -> None:
        self._state = state
        self.states: dict[str, Stateful] = {}
        self._saved: SavedAttachments | None = None

    def _restoring(self, name: str) -> AbstractContextManager[None]:
        wording = checkpoint_error(f"{name} was not restored from the checkpoint.")
        return self._state.control.raising_on_all_ranks(f"attaching {name}", wording)

    def add_per_parameter(self, kind: str, dtype: torch.dtype | None, fill: float | None) -> None:
        if kind in BUILT_IN_KINDS or not kind.isidentifier():
            raise ZerofitError(f"A companion cannot be named {kind!r}. Use letters, digits and underscores.")
        if kind in self._state.per_parameter:
            return
        self._state.flush_weights(f"attaching {kind}")
        added = self._state.add_per_parameter(kind, dtype, fill)
        with self._restoring(kind):
            if self._saved:
                self._saved.load_per_parameter(kind)
            else:
                added.reset()

    def add_state(self, name: str, stateful: Stateful) -> None:
        is_new = name not in self.states
        self.states[name] = stateful
        if self._saved and is_new:
            with self._restoring(name):
                self._saved.load_state(name, stateful)

    def restore(self, saved: SavedAttachments) -> None:
        self._saved = saved
        for kind in self._state.per_parameter:
            with self._restoring(kind):
                saved.load_per_parameter(kind)
        for name, stateful in self.states.items():
            with self._restoring(name):
                saved.load_state(name, stateful)

    def after_update(self) -> None:
        """From here on the checkpoint's parts no longer belong to the weights."""
        self.warn_of_unclaimed("this run goes on without", "before the first step")
        self._saved = None

    def warn_of_unclaimed(self, consequence: str, when: str) -> None:
        saved = self._saved
        if not saved or self._state.rank:
            return
        if unclaimed := (saved.kinds - set(self._state.per_parameter)) | (saved.states - set(self.states)):
            _log.warning(
                "zerofit: the checkpoint also holds %s, which %s. To keep that, attach the same methods and callbacks "
                "%s.",
                *(some_of(sorted(unclaimed)), consequence, when),
            )
