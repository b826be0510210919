"""The weights of a layer of experts, which a rank also runs, and gets gradients for, in other ranks' passes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from torch import Tensor, nn
from torch.autograd.graph import Node

from zerofit import torch_internals
from zerofit.errors import RankError, ZerofitError
from zerofit.zero.model import ShardedModel
from zerofit.zero.table import ParamRef


class ExpertWeights:
    """They lie in flats of their own, in the unit around them. It is the `Weights` of expert/operations.py."""

    def __init__(self, model: ShardedModel, is_in_tile: Callable[[], bool], name: str, module: nn.Module) -> None:
        self._model, self._is_in_tile, self._name = model, is_in_tile, name
        self._refs = [model.table.refs[parameter] for parameter in module.parameters()]
        self._units = list(dict.fromkeys(ref.unit for ref in self._refs))

    @contextmanager
    def held(self, accumulators: Sequence[Node | None] = ()) -> Iterator[list[Tensor]]:
        model, sequencer = self._model, self._model.world.sequencer
        model.weight_sync.refuse_if_lent(self._name)
        with ExitStack() as exits:
            if torch_internals.inside_autograd():
                self._follow_backward(accumulators)
            elif not sequencer.threads.is_in_call:  # the script calls a block by itself
                exits.enter_context(sequencer.forward_call(None))
            exits.enter_context(sequencer.threads.lock)
            for unit in self._units:
                model.weight_sync.new_weights.wait_for(unit)
                if model.triggers:
                    model.triggers.unsharder.hold(unit)
                    exits.callback(unit.let_go)
            yield list(map(_values, self._refs))

    def _follow_backward(self, accumulators: Sequence[Node | None]) -> None:
        """It may be one that no engine has started, and that has not reached a parameter yet."""
        sequencer = self._model.world.sequencer
        is_whole = torch_internals.is_whole_backward() and any(ref.parameter.requires_grad for ref in self._refs)
        if is_whole or any(map(torch_internals.is_about_to_accumulate, filter(None, accumulators))):
            self._model.reducer.ensure_receiving()
        if not sequencer.in_call:
            sequencer.autograd_pass.enter(sequencer.call(None))

    def gather(self) -> list[Tensor]:
        for unit in self._units:
            self._model.weight_sync.new_weights.wait_for(unit)
        return [self._gathered(ref) if self._model.triggers else _values(ref) for ref in self._refs]

    def _gathered(self, ref: ParamRef) -> Tensor:
        _, flat, position = ref
        return flat.weights.all_gather_one(position, f"gathering {ref.name}").view(flat.shapes[position])

    def gradient_factors(self, accumulators: Sequence[Node | None]) -> list[float]:
        reducer = self._model.reducer
        factor = reducer.rescale_factor if reducer.is_receiving else 0.0
        if self._is_in_tile():  # it takes the gradients with torch.autograd.grad, and hands them to the pass around it
            return [factor] * len(accumulators)
        if any(map(torch_internals.is_asked_for, filter(None, accumulators))):
            raise ZerofitError(
                f"torch.autograd.grad cannot give the gradients of {self._name}, whose experts lie on several ranks. "
                'Call engine.backward(), and then engine.full_tensor(parameter, "gradient").'
            )
        return [factor if node and torch_internals.is_about_to_accumulate(node) else 0.0 for node in accumulators]

    def add_gradients(self, gradients: Sequence[Tensor | None], factors: Sequence[float]) -> None:
        for ref, gradient, factor in zip(self._refs, gradients, factors, strict=True):
            if gradient is not None and factor:
                self._model.reducer.add_for_others(ref, gradient, factor)

    def note_backward(self) -> None:
        for unit in {ref.unit for ref in self._refs if ref.flat.plan.trainable}:
            self._model.reducer.history.note_reduction(unit)

    @contextmanager
    def exchanging(self) -> Iterator[None]:
        triggers = self._model.triggers
        try:
            with triggers.paused() if triggers else nullcontext():  # an inner module would ask for its unit
                yield
        except RankError:
            raise
        except BaseException as error:
            self._model.world.link.abort_after(error, f"failed in {self._name}, which ends the engine")
            raise


def _values(ref: ParamRef) -> Tensor:
    with torch_internals.unguarded():
        return ref.parameter.detach()
