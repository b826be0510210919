"""At stages 1 and 2, the gathers that follow an update run beside the next forward pass."""

import atexit
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable, Container
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.link import Link
from zerofit.comm.transports.base import Wait
from zerofit.errors import RankError
from zerofit.zero.guard import Guard, PlainCopies, name_of
from zerofit.zero.params.constructors import ConstructorWatch, is_making_a_parameter
from zerofit.zero.storage.flat import Flat
from zerofit.zero.unit import Unit

# All ranks have started the gathers, so a rank that is failing can afford this much for the others' last weights.
_AFTER_AN_ERROR = timedelta(seconds=5)


class _Arriving(PlainCopies):
    __slots__ = ()


class _Gather(NamedTuple):
    parameters: list[Tensor]
    waits: list[Wait]


class NewWeights:
    """Owns the gathers of the last update until they are waited for. All ranks have started them, so a wait concerns
    this rank alone.

    What always holds: whoever uses a weight gets the new one. A unit is waited for
    - when its module is called;
    - at any other use of its parameters, which wear a guard until then (and constructors.py);
    - in the step itself, if a use could get past both, as one through an older view does.
    """

    def __init__(self, link: Link, device: torch.device) -> None:
        self._link, self._device, self._lock = link, device, threading.RLock()
        self._stream: torch.cuda.Stream | None = None
        """That of the last update."""
        self._constructors = ConstructorWatch(_Arriving, self.wait)
        self._guard = Guard(_Arriving, has_true_strides=True)
        self._guard.set_reader(self._read)
        self._gathers: dict[int, _Gather] = {}
        """By the index of the unit."""
        self._called: set[int] = set()
        """The units whose hook has run since the last update. In a compiled model it does not."""
        self._may_overlap = True
        self._exits = ExitStack()
        _alive.add(self)
        # A rank that left with its shards unsent would take them from a rank that goes on to save the model.
        self._exits.callback(atexit.unregister, atexit.register(self.close))
        self._exits.callback(multiprocessing.util.Finalize(None, self.close, exitpriority=0).cancel)

    def gather(self, units: list[Unit], updated: Container[Flat]) -> None:
        """Call it on every rank, when each has updated its shards."""
        called, self._called = self._called, set()
        self._stream, needed_now = self._current_stream(), []
        with self._lock, torch_internals.unguarded():
            for unit in units:
                flats = [flat for flat in unit.flats if flat in updated]
                can_overlap = self._may_overlap and unit.index in called and all(map(_only_parameters_read, flats))
                if not (waits := unit.share_weights(flats)):
                    continue
                parameters = [parameter for flat in flats for parameter in flat.parameters]
                self._gathers[unit.index] = _Gather(parameters, waits)
                self._guard.put_on(parameters)
                if not can_overlap:
                    needed_now.append(unit.index)
        torch_internals.before_compiling(_before_compiling)
        for index in needed_now:
            self._wait(index)
        if self._gathers:
            self._constructors.start()

    def _current_stream(self) -> torch.cuda.Stream | None:
        return torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None

    def before_forward(self, unit: Unit) -> None:
        self._constructors.stop()  # it would slow every operation of the pass
        self._called.add(unit.index)
        self.wait_for(unit)

    def wait_for(self, unit: Unit) -> None:
        if unit.index in self._gathers:
            self._wait(unit.index)

    def wait(self) -> None:
        self._constructors.stop()
        for index in list(self._gathers):
            self._wait(index)

    def _wait(self, index: int) -> None:
        """If it fails the guard stays on, since the weights are part old and part new."""
        with self._lock:
            if gather := self._gathers.get(index):
                while gather.waits:
                    gather.waits[0]()
                    del gather.waits[0]
                if (stream := self._current_stream()) and stream != self._stream:
                    stream.synchronize()  # only this stream has waited, and the others will not be asked to
                self._guard.take_off(gather.parameters)
                del self._gathers[index]

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.wait()  # whoever reads one weight from outside usually goes on to the others
        result = function(*args, **kwargs)
        return nn.Parameter(result, False) if name_of(function) == "detach" and is_making_a_parameter() else result

    def before_compiling(self) -> None:
        # Code that is compiled outside the units would be compiled again whenever it meets a guard.
        if self._gathers and not self._called:
            self._may_overlap = False
        self.wait()

    def close(self) -> None:
        is_failing = sys.exc_info()[1] or getattr(sys, "last_value", None)
        with suppress(RankError), self._link.waiting_up_to(_AFTER_AN_ERROR if is_failing else self._link.timeout):
            self.wait()
        self._exits.close()
        _alive.discard(self)


def _only_parameters_read(flat: Flat) -> bool:
    """False if the script has a view of its weights, or something like a traced model holds a parameter."""
    if flat.layout.ranks == 1 or flat.has_outside_views():
        return False
    with torch.enable_grad():
        return not any(map(torch_internals.is_held_inside_torch, flat.parameters))


_alive: weakref.WeakSet[NewWeights] = weakref.WeakSet()


def _before_compiling(_about: Any) -> None:
    for each in list(_alive):
        each.before_compiling()


def _before_fork() -> None:
    for each in list(_alive):
        with suppress(RankError):
            each.wait()  # the child has no connections


os.register_at_fork(before=_before_fork)
