"""Where each loader that feeds the training stands, for checkpoints.

A resumed run may make its loaders after the load, in another order, and with others among them. So a saved place is
only *offered* to the loaders that fit it best, and goes to the one that is then trained on.
"""

import itertools
import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from zerofit.engine.data.fingerprint import Fingerprint
from zerofit.engine.data.loader import ShardedLoader

LoaderPosition = dict[str, Any]

_NUMBER = ", number "
_MOST_ENDED_LOADERS = 64
_log = logging.getLogger("zerofit")


class _Identity(NamedTuple):
    description: str
    """Its dataset's length, its shuffling and its seed."""
    number: int
    """Among the loaders of that description which were alive when it was made."""
    data: Fingerprint | None
    """None in the checkpoints of earlier releases."""


@dataclass(eq=False)
class _Place:
    identity: _Identity
    position: LoaderPosition
    was_recognised: bool = False

    def is_surely_of(self, loader: _Identity) -> bool:
        return self.identity.data == loader.data if self.identity.data else self.identity.number == loader.number

    def fit(self, loader: _Identity) -> tuple[bool, int] | None:
        """Higher is better. None if it cannot be that loader's."""
        saved = self.identity.data
        if self.identity.description != loader.description:
            return None
        if not saved or not loader.data:
            return False, 0
        if saved.rules_out(loader.data) or (self.was_recognised and saved != loader.data):
            return None
        return saved == loader.data, saved.shared_with(loader.data)


@dataclass(eq=False)
class _Tracked:
    """It outlives its loader."""

    loader: Callable[[], ShardedLoader | None]
    identity: _Identity
    mark: LoaderPosition
    offer: _Place | None = None
    is_settled: bool = False
    """Whether it takes no more offers."""
    is_trained_on: bool = False


class LoaderPositions:
    def __init__(self) -> None:
        self._tracked: list[_Tracked] = []
        self._unclaimed: list[_Place] = []
        self._has_warned = self._has_resumed = False
        self.when_training_resumes: Callable[[], None] | None = None

    def _live(self) -> list[tuple[_Tracked, ShardedLoader]]:
        return [(each, loader) for each in self._tracked if (loader := each.loader()) is not None]

    def add(self, loader: ShardedLoader) -> ShardedLoader:
        live = [each for each, _ in self._live()]
        ended = [each for each in self._tracked if each.is_trained_on and each not in live]
        taken = {each.identity.number for each in live if each.identity.description == loader.description}
        number = next(number for number in itertools.count(1) if number not in taken)
        new = _Tracked(weakref.ref(loader), _Identity(loader.description, number, loader.fingerprint), loader.mark)
        self._tracked = [*ended[-_MOST_ENDED_LOADERS:], *live, new]
        loader.before_pass = lambda: self._before_pass(new)
        loader.before_pass_from_mark = self._resume
        loader.after_pass = lambda was_empty: self._after_pass(new, was_empty)
        self._make_offers()
        return loader

    def _make_offers(self) -> None:
        waiting = [(each, loader) for each, loader in self._live() if not each.is_settled]
        offers = _match([each for each, _ in waiting], self._unclaimed)
        for each, loader in waiting:
            place = offers.get(each)
            if place is each.offer:
                continue
            each.offer = place
            if place:
                place.was_recognised |= place.is_surely_of(each.identity)
                loader.return_to(place.position)
            else:
                loader.return_to({})

    def _before_pass(self, each: _Tracked) -> None:
        """An evaluation must not begin at a place that is perhaps another loader's."""
        is_doubtful = each.offer and not each.offer.is_surely_of(each.identity)
        if is_doubtful and not torch.is_grad_enabled() and (loader := each.loader()) is not None:
            each.offer, each.is_settled = None, True
            loader.return_to({})
            self._make_offers()

    def _after_pass(self, each: _Tracked, was_empty: bool) -> None:
        """A script may train on nothing that was left of the epoch. Its next loader must not be sent there again."""
        if each.offer and torch.is_grad_enabled() and (was_empty or each.offer.is_surely_of(each.identity)):
            self._settle([each])

    def _settle(self, newly_trained: list[_Tracked]) -> None:
        for new in newly_trained:
            self._unclaimed = [place for place in self._unclaimed if place is not new.offer]
            new.offer, new.is_settled, new.is_trained_on = None, True, True
            # It takes over from an ended loader of the same data, as one that is made for each epoch does.
            self._tracked = [each for each in self._tracked if each.loader() is not None or not _is_alike(each, new)]
        self._make_offers()

    def note_backward(self) -> None:
        if not self._has_resumed:
            self._resume()
        self.when_training_resumes = None
        moved = [each for each, loader in self._live() if loader.move_mark()]
        if newly_trained := [each for each in moved if not each.is_trained_on]:
            self._settle(newly_trained)
        if self._unclaimed and not self._has_warned:
            self._warn_of_lost_places()

    def _warn_of_lost_places(self) -> None:
        offered = [each.offer for each, _ in self._live()]
        for place in self._unclaimed:
            if place.position["position"] and not place.was_recognised and place not in offered:
                self._has_warned = True
                return _log.warning(
                    "zerofit: the checkpoint was saved in the middle of a pass over a loader (%s), but this run has "
                    "made no such loader, so it may repeat samples. Call engine.dataloader() with the same dataset "
                    "and seed.",
                    place.identity.description,
                )

    def _resume(self) -> None:
        if self.when_training_resumes:
            self._has_resumed = True
            self.when_training_resumes()

    def state_dict(self) -> dict[str, LoaderPosition]:
        own = [(each.identity, each.mark) for each in reversed(self._tracked) if each.mark and not each.offer]
        saved: dict[str, LoaderPosition] = {}
        for identity, position in (*own, *((place.identity, place.position) for place in self._unclaimed)):
            names = (f"{identity.description}{_NUMBER}{number}" for number in itertools.count(identity.number))
            data = {"data": identity.data._asdict()} if identity.data else {}
            saved[next(name for name in names if name not in saved)] = position | data
        return saved

    def load_state_dict(self, positions: dict[str, LoaderPosition]) -> None:
        self._unclaimed = [_place_of(name, dict(saved)) for name, saved in positions.items()]
        self._has_warned, live = False, self._live()
        self._tracked = [each for each, _ in live]
        for each, loader in live:
            if each.mark:
                loader.return_to({})
            each.offer, each.is_settled, each.is_trained_on = None, False, False
        self._make_offers()


def _is_alike(one: _Tracked, other: _Tracked) -> bool:
    return (one.identity.description, one.identity.data) == (other.identity.description, other.identity.data)


def _place_of(name: str, saved: LoaderPosition) -> _Place:
    description, _, number = name.rpartition(_NUMBER)
    data = saved.pop("data", None)
    return _Place(_Identity(description, int(number), data and Fingerprint(**data)), saved)


def _match(loaders: list[_Tracked], places: list[_Place]) -> dict[_Tracked, _Place]:
    """Best fits first, one loader for each place. A loader that is left shares one that it fits just as well."""
    pairs = [(fit, each, place) for each in loaders for place in places if (fit := place.fit(each.identity))]
    pairs.sort(key=lambda pair: (pair[0], pair[1].identity.number == pair[2].identity.number), reverse=True)
    offers: dict[_Tracked, _Place] = {}
    best: dict[_Place, tuple[bool, int]] = {}
    for fit, each, place in pairs:
        if each not in offers and place not in best:
            offers[each], best[place] = place, fit
    for fit, each, place in pairs:
        if each not in offers and fit >= best[place]:
            offers[each] = place
    return offers
