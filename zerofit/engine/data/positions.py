"""Where each loader that feeds the training stands, for checkpoints.

A loader is known by its dataset's length, its shuffling and its seed, since it may be made after the load.
"""

import itertools
import logging
import weakref
from collections.abc import Callable

from zerofit.engine.data.loader import ShardedLoader

LoaderPosition = dict[str, int]

_log = logging.getLogger("zerofit")


class LoaderPositions:
    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[str, ShardedLoader] = weakref.WeakValueDictionary()
        self._positions: dict[str, LoaderPosition] = {}
        self._unclaimed: dict[str, LoaderPosition] = {}
        self._has_warned = self._has_resumed = False
        self.when_training_resumes: Callable[[], None] | None = None

    def add(self, loader: ShardedLoader) -> ShardedLoader:
        names = (f"{loader.description}, number {number}" for number in itertools.count(1))
        name = next(name for name in names if name not in self._live)
        self._live[name], self._positions[name] = loader, loader.mark
        if name in self._unclaimed:
            loader.return_to(self._unclaimed.pop(name))
            loader.before_pass_from_mark = self._resume
        return loader

    def note_backward(self) -> None:
        if not self._has_resumed:
            self._resume()
        self.when_training_resumes = None
        for loader in self._live.values():
            loader.move_mark()
        lost = [name for name, saved in self._unclaimed.items() if saved["position"]]
        if lost and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "zerofit: the checkpoint was saved in the middle of a pass over a loader (%s), but this run has made "
                "no such loader, so it may repeat samples. Call engine.dataloader() with the same dataset and seed.",
                lost[0],
            )

    def _resume(self) -> None:
        if self.when_training_resumes:
            self._has_resumed = True
            self.when_training_resumes()

    def state_dict(self) -> dict[str, LoaderPosition]:
        return self._unclaimed | {name: dict(position) for name, position in self._positions.items() if position}

    def load_state_dict(self, positions: dict[str, LoaderPosition]) -> None:
        self._unclaimed, self._has_warned = dict(positions), False
        self._positions = {name: loader.mark for name, loader in self._live.items()}
        for name, loader in self._live.items():
            if name in positions or loader.mark:
                loader.return_to(self._unclaimed.pop(name, {"epoch": 0, "position": 0}))
