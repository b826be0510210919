"""Gives `.grad` its values between backward and step: the mean over the ranks so far, without the loss scale."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.ordering import signals
from zerofit.comm.ordering.control import Host
from zerofit.errors import ZerofitError
from zerofit.zero.grads.placeholder import GradientPlaceholder, Source
from zerofit.zero.grads.reducer import Reducer
from zerofit.zero.state.sharded_state import ShardedState
from zerofit.zero.table import ParamRef

_NAME = "a use of .grad"
_ATEN = torch.ops.aten
_NORMS = (_ATEN.linalg_vector_norm.default, _ATEN._foreach_norm.Scalar)
_SCALINGS = (_ATEN.mul_.Tensor, _ATEN.mul_.Scalar, _ATEN._foreach_mul_.Tensor, _ATEN._foreach_mul_.Scalar)


class _Request(NamedTuple):
    numbers: list[int]
    """Of parameters, in the order of the table."""
    norm: float | None = None
    """The order of the norm, if that is all that is wanted of them."""
    factor: str | None = None
    """Or what to multiply them by. As text, since a NaN differs from itself."""
    writes: bool = False
    weighs: bool = False
    """Whether it is only to add up the weights of a batch."""


class GradAttribute:
    """Runs the operators that get a `GradientPlaceholder`. Each is a rendezvous, in which the ranks gather the full
    gradient. What `clip_grad_norm_` does needs only the shards: a norm, and a product with a number.

    Some ranks alone may read, if the others have gone on to the step, since they serve there. All must write.
    """

    def __init__(self, state: ShardedState, reducer: Reducer, step: str) -> None:
        """`step` is the name of the step's rendezvous."""
        self._state, self._reducer, self._step = state, reducer, step
        self._refs = list(state.table.refs.values())
        self._numbers = {ref.parameter: number for number, ref in enumerate(self._refs)}
        self._weight: Tensor | None = None
        reducer.placeholders.read = self._run

    @property
    def host(self) -> Host:
        return Host(self._step, _NAME, self._serve)

    @contextmanager
    def weighted(self, weight: Tensor, *, is_used: bool) -> Iterator[None]:
        """Around a step whose gradient is a weighted sum. The ranks add up their weights ahead of the update only if
        one will use `.grad`, since the host must wait for the device to do so."""
        self._weight = weight
        try:
            if is_used:
                self._ask([], weighs=True)
                self._reducer.placeholders.show()  # also with no sample, or in a stage that trains nothing
            yield
        finally:
            self._weight, self._reducer.weight = None, 1.0

    # On the rank that uses a placeholder

    def _run(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        gradients = torch_internals.tree_leaves(args[0])
        on_shards = not kwargs and all(map(_is_plain_gradient, gradients))
        order = args[1] if len(args) > 1 else 2
        if on_shards and function in _NORMS and order > 0 and not any(args[2:]):
            norms = self._ask([gradient.source for gradient in gradients], norm=order)
            return norms if isinstance(args[0], list) else norms[0]
        if on_shards and function in _SCALINGS and _is_number(args[1]):
            self._ask([gradient.source for gradient in gradients], factor=repr(float(args[1])), writes=True)
            return args[0] if isinstance(args[0], Tensor) else None
        return self._run_on_full_tensors(function, args, kwargs)

    def _run_on_full_tensors(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves = torch_internals.tree_leaves((args, kwargs))
        sources = list(dict.fromkeys(leaf.source for leaf in filter(_is_placeholder, leaves)))
        for ref in (source.ref for source in sources):
            if split := ref.flat.splits[ref.position]:
                raise ZerofitError(
                    f"{ref.name} is split over {split.group_name}, so its .grad would be only this rank's part. Use "
                    'engine.full_tensor(parameter, "gradient") and engine.set_full_tensor().'
                )
        targets = list(filter(_is_placeholder, torch_internals.written_by(function, args, kwargs)))
        written = dict.fromkeys(target.source for target in targets)
        fulls = {}
        for source, full in zip(sources, self._ask(sources, writes=bool(written)), strict=True):
            if source.zeroed:
                full.zero_()
            # An edit is made in fp32. Anything else gets the type that `.grad` shows.
            fulls[source] = full if source in written else full.to(source.ref.flat.plan.dtype)
        args, kwargs = torch_internals.tree_map(
            lambda leaf: leaf.part_of(fulls[leaf.source]) if _is_placeholder(leaf) else leaf, (args, kwargs)
        )
        result = function(*args, **kwargs)
        for source in written:
            self._write(source, fulls[source])
        return targets[0] if targets and isinstance(result, Tensor) else result

    def _write(self, source: Source, full: Tensor) -> None:
        _, flat, position = source.ref
        # Zeros stay no gradient, or clipping by value would make the optimizer update unused parameters.
        array = self._state.gradient_to_write(flat, [position] if full.any() else [])
        array.assign(position, full * self._state.gradient_scale)
        source.zeroed = False

    def _ask(self, sources: list[Source], **wanted: Any) -> list[Tensor]:
        request = _Request([self._numbers[source.ref.parameter] for source in sources], **wanted)
        with signals.deferred():
            self._reducer.reduce_the_rest()
            return self._serve(self._state.control.as_guest(self.host, request), request)

    # On every rank

    def _serve(self, everyones: dict[int, Any], mine: _Request | None = None) -> list[Tensor]:
        requests = [_Request(*fields) for fields in everyones.values() if fields]
        if len(everyones) > 1 and (changed := [request.numbers[0] for request in requests if request.writes]):
            raise ZerofitError(
                f"The gradient of {self._refs[changed[0]].name} is changed on some ranks only, or not alike. Each "
                "rank holds a shard of all ranks' gradient, so make the same change on every rank."
            )
        # The ranks at the step have dropped what was zeroed or set, and the others have not yet.
        if None in everyones.values() and not self._state.control.all_true(_NAME, not (mine and self._is_edited())):
            raise ZerofitError("Some ranks alone read a .grad, after one was zeroed or set. Read it on every rank.")
        self._reducer.averager.average_the_rest(_NAME)
        answers = [(request, self._answer(request)) for request in requests]
        return next((answer for request, answer in answers if request == mine), [])

    def _is_edited(self) -> bool:
        return bool(self._reducer.placeholders.edited())

    def _answer(self, request: _Request) -> list[Tensor]:
        refs = [self._refs[number] for number in request.numbers]
        if request.weighs:
            assert self._weight is not None
            self._state.mesh.everyone.all_reduce(total := self._weight.clone(), _NAME)
            self._reducer.weight = (float(total) or 1) / self._state.mesh.shape.per_stage
        if request.norm:
            return [self._norm(ref, request.norm) for ref in refs]
        if request.factor is None:
            return [self._full(ref) for ref in refs]
        for ref in refs:
            self._scale(ref, float(request.factor))
        return []

    def _full(self, ref: ParamRef) -> Tensor:
        state, (_, flat, position) = self._state, ref
        array = state.array(flat, "gradient")
        if not state.has_gradient(flat):  # another rank may have one
            with array.editing() as values:
                values.zero_()
        return flat.full_tensor(array, position, _NAME).div_(state.gradient_scale)

    def _norm(self, ref: ParamRef, order: float) -> Tensor:
        state, (_, flat, position) = self._state, ref
        of_ranks = torch.zeros(state.mesh.everyone.link.size, dtype=flat.master.dtype.to_real(), device=state.device)
        if flat.is_original and state.has_gradient(flat) and (fragment := flat.layout.fragment(position, flat.shard)):
            values = state.array(flat, "gradient").store.load_span(fragment.in_span)
            of_ranks[state.rank] = torch.linalg.vector_norm(values, order)
        state.mesh.everyone.all_reduce(of_ranks, _NAME)
        norm: Tensor = torch.linalg.vector_norm(of_ranks, order)
        return norm / state.gradient_scale

    def _scale(self, ref: ParamRef, factor: float) -> None:
        state, (_, flat, position) = self._state, ref
        if factor == 1 or not state.has_gradient(flat):
            return
        accumulator = self._reducer.accumulators[flat]
        if fragment := flat.layout.fragment(position, accumulator.summed.local):
            with accumulator.summed.store.editing_span(fragment.in_span) as values:
                values.mul_(factor)
            accumulator.known_squares = None


def _is_placeholder(value: Any) -> bool:
    return isinstance(value, GradientPlaceholder)


def _is_plain_gradient(value: Any) -> bool:
    return _is_placeholder(value) and value.is_whole and not value.source.zeroed


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.dim() or value.is_complex() or _is_placeholder(value))
    return isinstance(value, int | float)
