"""Lets the user's code use parameters and their `.grad` as in one process, while both are sharded."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor

from zerofit import torch_internals
from zerofit.errors import RankError, ZerofitError
from zerofit.zero.guard import Guard, PlainCopies, name_of, nan_like
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.storage.flat import Flat
from zerofit.zero.table import ParamRef

Kind = Literal["weight", "gradient"]


class _Lent(PlainCopies):
    __slots__ = ()


class _Loan(NamedTuple):
    values: Tensor
    as_gathered: Tensor


class Edits(NamedTuple):
    """Numbers of parameters, in the order of the table."""

    weights: list[int]
    gradients: list[int]
    not_just_zeroed: list[int]
    """Among the `gradients`."""
    dropped: list[int]


class _Request(NamedTuple):
    wanted: tuple[int, Kind] | None
    edits: Edits | None = None
    """Once this rank wants nothing more."""


class Lender:
    """Each parameter wears a guard, and so does a stand-in in its `.grad`. At a use, all ranks gather the full fp32
    tensor, and the function gets that. Each rank takes its shard of an edit, and drops the tensor when the next is
    asked for, unless something still views it. So code that goes through the parameters needs memory for one.
    """

    def __init__(self, state: ShardedState) -> None:
        self._state, self.refs = state, list(state.table.refs.values())
        self._guard = Guard(_Lent, hands_over_grad=True)
        self._guard.set_reader(self._read)
        self._name = ""
        self._keys: dict[Tensor, tuple[int, Kind]] = {}
        self._grads: dict[Tensor, Any] = {}
        """What the user's code finds in `.grad`, or has put there."""
        self._loans: dict[tuple[int, Kind], _Loan] = {}
        self._edits = Edits([], [], [], [])

    @contextmanager
    def lending(self, name: str, with_gradient: set[Tensor]) -> Iterator[Edits]:
        """On every rank, once the gradient is complete. The edits are known at the end, and the same on all ranks."""
        self._name, self._edits = name, Edits([], [], [], [])
        state, written = self._state, list[Flat]()
        with state.writing_weights(written):
            try:
                with state.lent(), state.control.before_user_collectives(self._serve), self._guarding(with_gradient):
                    yield self._edits
                written += self._agree_on_edits()
            except BaseException as error:
                state.is_half_updated |= bool(self._edits.weights)
                state.control.report_failure(error)
                raise
            finally:
                self._keys, self._grads, self._loans = {}, {}, {}
            for flat in written:  # a hook that draws noise has made the replicas differ
                if flat.replicas.link.size > 1:
                    with flat.master.editing() as values:
                        flat.replicas.broadcast(values, 0, name)
        state.flush_weights(name)  # for what was written through a view, past the guard

    @contextmanager
    def _guarding(self, with_gradient: set[Tensor]) -> Iterator[None]:
        parameters = [ref.parameter for ref in self.refs]
        with torch_internals.unguarded():
            for number, (ref, parameter) in enumerate(zip(self.refs, parameters, strict=True)):
                self._keys[parameter] = number, "weight"
                if parameter in with_gradient:
                    self._grads[parameter] = nan_like(parameter, ref.flat.master.dtype)
                    self._keys[self._grads[parameter]] = number, "gradient"
        stand_ins = dict(self._grads)
        self._guard.put_on(self._keys)
        try:
            yield
            for parameter, grad in self._grads.items():
                self._take_assigned(self._keys[parameter][0], grad, stand_ins.get(parameter))
            self._take_edits()
        finally:
            self._guard.take_off(parameters)

    def _read(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (name := name_of(function)) == "grad.__get__":
            return self._grads.get(args[0])
        if name.startswith("grad."):  # not in torch's own, which would refuse fp32 for a 16-bit parameter
            self._grads[args[0]] = args[1] if name == "grad.__set__" else None
            return None
        guarded = [leaf for leaf in torch_internals.tree_leaves((args, kwargs)) if self._guard.is_on(leaf)]
        if any(tensor not in self._keys for tensor in guarded):
            raise ZerofitError("This .grad was kept from a hook, and has values only there. Keep a clone of it.")
        needed = [self._keys[tensor] for tensor in guarded]
        for key in needed:
            if key not in self._loans:
                self._exchange(_Request(key), keep=needed)
        lent = {id(tensor): self._loans[key].values for tensor, key in zip(guarded, needed, strict=True)}
        args, kwargs = torch_internals.tree_map(lambda leaf: lent.get(id(leaf), leaf), (args, kwargs))
        result = function(*args, **kwargs)
        return next((tensor for tensor in guarded if lent[id(tensor)] is result), result)

    def _exchange(self, mine: _Request, keep: list[tuple[int, Kind]]) -> dict[int, _Request]:
        """A rank gathers whatever any rank wants, so one alone may read."""
        self._take_edits()
        self._loans = {
            key: loan for key, loan in self._loans.items() if key in keep or torch_internals.shares_storage(loan.values)
        }
        requests = self._state.control.all_gather(self._name, mine)
        for number, kind in sorted({(wanted[0], wanted[1]) for wanted, _ in requests.values() if wanted}):
            _, flat, position = self.refs[number]
            full = flat.full_tensor(self._state.array(flat, kind), position, self._name)
            if (number, kind) == mine.wanted:
                self._loans[number, kind] = _Loan(full.clone(), full)
        return requests

    def _serve(self, edits: Edits | None = None) -> dict[int, _Request]:
        """Until no rank wants anything."""
        while True:
            requests = self._exchange(_Request(None, edits), keep=list(self._loans))
            if not any(request.wanted for request in requests.values()):
                return requests

    def _take_edits(self) -> None:
        for (number, kind), (values, before) in self._loans.items():
            is_same = (values == before) | (values.isnan() & before.isnan())
            if not is_same.all():
                self._write(number, kind, values, just_zeroed=bool((is_same | (values == 0)).all()))
                before.copy_(values)

    def _take_assigned(self, number: int, assigned: Tensor | None, stand_in: Tensor | None) -> None:
        if assigned is None and stand_in is not None:
            self._edits.dropped.append(number)
        elif assigned is not None and assigned is not stand_in and self.refs[number].flat.plan.trainable:
            values = assigned.detach().to_dense()
            if stand_in is None:
                self._write(number, "gradient", values, just_zeroed=False)
            else:
                stand_in.copy_(values)

    def _write(self, number: int, kind: Kind, values: Tensor, *, just_zeroed: bool) -> None:
        _, flat, position = self.refs[number]
        array = flat.master if kind == "weight" else self._state.gradient_to_write(flat, [position])
        split = flat.splits[position]
        array.assign(position, split.take(values) if split and values.shape == split.shape else values)
        (self._edits.weights if kind == "weight" else self._edits.gradients).append(number)
        if kind == "gradient" and not just_zeroed:
            self._edits.not_just_zeroed.append(number)

    def _agree_on_edits(self) -> list[Flat]:
        """Gives the flats whose weights were edited."""
        for numbers in self._edits:
            numbers[:] = sorted(set(numbers))
        if len(requests := self._serve(self._edits)) > 1:
            raise RankError(
                f"Ranks {list(requests)} changed different weights or gradients in {self._name}, and each rank keeps "
                "only its shard of a change. A hook that changes something must run on every rank."
            )
        edited: list[ParamRef] = [self.refs[number] for number in self._edits.weights]
        return list(dict.fromkeys(ref.flat for ref in edited))
