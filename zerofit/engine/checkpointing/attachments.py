"""Gives each companion and each named state its part of the last checkpoint, whichever of the two came first."""

import logging
from collections.abc import Callable

import torch

from zerofit.checkpoint.io.failures import Together
from zerofit.checkpoint.state.attachments import SavedAttachments, Stateful
from zerofit.errors import ZerofitError, some_of
from zerofit.zero.model import ShardedModel
from zerofit.zero.state.local_shards import BUILT_IN, Companion

_log = logging.getLogger("zerofit")


class Attachments:
    def __init__(self, model: ShardedModel) -> None:
        self._model = model
        self.states: dict[str, Stateful] = {}
        self._saved: SavedAttachments | None = None

    def _together(self, name: str, action: Callable[[], None]) -> None:
        failure = f"{name} was not restored from the checkpoint."
        Together(lambda message: self._model.meet(f"attaching {name}", message), failure).run(action)

    def add_companion(self, kind: str, dtype: torch.dtype | None, fill: float | None) -> None:
        model, saved = self._model, self._saved
        if kind in BUILT_IN or not kind.isidentifier():
            raise ZerofitError(f"A companion cannot be named {kind!r}. Use letters, digits and underscores.")
        if kind in model.companions:
            return
        model.meet_and_keep_writes(f"attaching {kind}")
        model.fence()
        model.companions[kind] = companion = Companion.of(model, dtype, fill)
        self._together(kind, lambda: saved.load_companion(kind) if saved else companion.reset())

    def add_state(self, name: str, stateful: Stateful) -> None:
        saved, is_new = self._saved, name not in self.states
        self.states[name] = stateful
        if saved and is_new:
            self._together(name, lambda: saved.load_state(name, stateful))

    def restore(self, saved: SavedAttachments) -> None:
        self._saved = saved
        for kind in self._model.companions:
            self._together(kind, lambda: saved.load_companion(kind))  # noqa: B023
        for name, stateful in self.states.items():
            self._together(name, lambda: saved.load_state(name, stateful))  # noqa: B023

    def after_update(self) -> None:
        """From here on the checkpoint's parts no longer belong to the weights."""
        saved, self._saved = self._saved, None
        unclaimed = (saved.kinds - set(self._model.companions)) | (saved.states - set(self.states)) if saved else ()
        if unclaimed and not self._model.world.rank:
            _log.warning(
                "zerofit: the checkpoint also holds %s, which this run goes on without. To keep that, attach the same "
                "methods and callbacks before the first step.",
                some_of(sorted(unclaimed)),
            )
