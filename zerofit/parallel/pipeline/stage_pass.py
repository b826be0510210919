"""One run of `loss_fn` on one virtual stage. It stands in for the `forward` of every block."""

import pickle
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.errors import RankError, ZerofitError, summarize
from zerofit.parallel.group import TensorGroup
from zerofit.parallel.pipeline.absent import Absent, Origin, origin_of
from zerofit.parallel.pipeline.channel import Message
from zerofit.parallel.pipeline.crossing import Incoming, Outgoing, absent_from, outline_of
from zerofit.parallel.pipeline.later import LATER, PastTheCut
from zerofit.parallel.pipeline.outer_buffers import OuterBuffers
from zerofit.parallel.pipeline.plan import ModelLibrary, PipelinePlan
from zerofit.parallel.pipeline.seeds import Seeds
from zerofit.parallel.pipeline.side_effects import SideEffects
from zerofit.zero.hooks import tensors_in

_NO_CHAIN = (
    "A pipeline needs blocks that run in their order, each once in a call of the model, and no call may depend on the "
    "result of another. Move the cuts with pipeline.cuts, or use ZeRO stage 3 without a pipeline."
)


class _Record(NamedTuple):
    """Of a block's call in an earlier stage. A message's content lists them all."""

    block: int
    stage: int
    output: bytes
    attributes: bytes
    """The tensors that it has left on its modules, as an auxiliary loss often is."""
    collected: bytes = outline_of({})
    """What the model's library had collected from all blocks so far, if this one lies before a cut."""


class Surroundings(NamedTuple):
    plan: PipelinePlan
    library: ModelLibrary
    device: torch.device
    tensor_group: TensorGroup | None
    outer_buffers: OuterBuffers


class StagePass:
    """A block before this stage's is passed over: it gives what it gave in its own stage, as absent tensors, or with
    the values that have arrived if it is the last of them. A block after this stage's ends the call.

    What always holds: no absent tensor reaches one of this stage's blocks, the next stage, or the loss.
    """

    def __init__(self, around: Surroundings, virtual_stage: int, arrived: Message, seeds: Seeds) -> None:
        self._plan, self._library, self._device, tensor_group, self._outer_buffers = around
        self._own, self._stage = self._plan.blocks_of(virtual_stage), virtual_stage % self._plan.stages
        self.is_last = self._own.stop == len(self._plan.blocks)
        self.incoming, self.outgoing = Incoming(arrived.tensors, tensor_group), Outgoing(self._device)
        self._expected: deque[_Record] = deque(arrived.content)
        self._records: list[_Record] = []
        self._seeds, self._undo, self._before_blocks = seeds, ExitStack(), ExitStack()
        self._is_past_the_cut = False
        self._spoilt: list[Origin] = []
        self._collected = b""

    def run(self, loss_fn: Callable[[], Any]) -> Any:
        """Gives the result in the last stage, and in any other the message for the next."""
        with self._undo:
            self._undo.callback(self._before_blocks.close)
            self._begin_call()
            try:
                result = loss_fn()
            except Exception as error:
                # From the cut on, `loss_fn` has had no real output. The last stage sees any error that is real.
                if isinstance(error, RankError) or not self._is_past_the_cut:
                    raise
        if self._expected:
            raise ZerofitError(f"{self._plan.names[self._expected[0].block]} ran in its stage alone. {_NO_CHAIN}")
        if not self.is_last:
            tensors, self.outgoing.tensors = self.outgoing.tensors, []
            return Message(self._records, tensors)
        if origin := origin_of(result):
            raise origin.refusal("the loss")
        return result

    def call_model(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(leaf is LATER for leaf in torch_internals.tree_leaves((args, kwargs))):
            raise PastTheCut
        self._begin_call()
        try:
            return model(*args, **kwargs)
        except PastTheCut:
            return LATER
        finally:
            self._seeds.after_call()

    def _begin_call(self) -> None:
        """The code before the blocks is the first virtual stage's work. Any other only goes through it."""
        self._is_past_the_cut = False
        if self._own.start and Absent.spoilt is None:
            self._before_blocks.enter_context(self._outer_buffers.unchanged())
            self._before_blocks.callback(setattr, Absent, "spoilt", None)
            Absent.spoilt = self._spoilt

    def call_block(self, number: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if number >= self._own.stop:
            if self._is_past_the_cut:
                self._is_past_the_cut = False  # an error in this is a real one
                collected = self.outgoing.pack(self._library.collected_outputs())
                self._is_past_the_cut = True
                self._records[-1] = self._records[-1]._replace(collected=collected)
                raise PastTheCut
            names = self._plan.names
            raise ZerofitError(f"{names[number]} was called, but not {names[self._own[-1]]} before it. {_NO_CHAIN}")
        self._is_past_the_cut = False
        self._before_blocks.close()
        output = self._run_own(number, forward, args, kwargs) if number in self._own else self._pass_over(number)
        self._seeds.after_block(number)
        return output

    def _pass_over(self, number: int) -> Any:
        name, block = self._plan.names[number], self._plan.blocks[number]
        if not self._expected or self._expected[0].block != number:
            raise ZerofitError(
                f"{name} was called out of turn, or with the result of a later block. If loss_fn calls the model more "
                f"than once, make all calls before it reads or unpacks any result. {_NO_CHAIN}"
            )
        self._records.append(record := self._expected.popleft())
        stashed = Origin((f"a tensor that {name} keeps as an attribute",), record.stage)
        for (path, attribute), value in absent_from(record.attributes, self._device, stashed).items():
            attributes = vars(block.get_submodule(path))
            self._undo.callback(attributes.update, {attribute: attributes.get(attribute)})
            attributes[attribute] = value
        if number != self._own.start - 1:
            return absent_from(record.output, self._device, Origin((f"the output of {name}",), record.stage))
        output, self._collected = self.incoming.unpack(record.output), record.collected
        if self._spoilt and _has_nan(output):  # as after an overflow, when NaN shows nothing
            self._spoilt.clear()
        return output

    def _take_spoilt(self, arguments: Any) -> Origin | None:
        origin = self._spoilt[0] if self._spoilt and _has_nan(arguments) else None
        self._spoilt.clear()
        return origin

    def _run_own(self, number: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name, block = self._plan.names[number], self._plan.blocks[number]
        if origin := origin_of((args, kwargs)) or self._take_spoilt((args, kwargs)):
            raise origin.refusal(f"the input of {name}")
        if self._collected:  # only now, when the hooks of the blocks that were passed over have added theirs
            collected, self._collected = self.incoming.unpack(self._collected), b""
            for key, values in self._library.collected_outputs().items():
                values[:] = collected[key]
        if self.is_last:
            return forward(*args, **kwargs)
        # The first is the hidden state, which a block may change in place.
        effects = SideEffects(name, block, [*args, *kwargs.values()][1:], self._library.is_cache)
        effects.check(output := forward(*args, **kwargs))
        try:
            stashed = outline_of(effects.stashed())
            packed = self._cross(name, output) if number == self._own[-1] else outline_of(output)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ZerofitError(
                f"The output of {name} cannot be sent to the next pipeline stage. Return tensors in tuples, dicts or "
                f"objects that can be pickled. {summarize(error)}"
            ) from error
        self._records.append(_Record(number, self._stage, packed, stashed))
        return output

    def _cross(self, name: str, output: Any) -> bytes:
        if torch_internals.is_in_forward_of_a_function():
            raise ZerofitError(
                f"{name} lies before a cut of the pipeline, and inside a reentrant checkpoint, which hides its graph. "
                "Pass use_reentrant=False, or use activation_checkpointing in the config."
            )
        packed = self.outgoing.pack(output)
        self._is_past_the_cut = True
        return packed


def _has_nan(value: Any) -> bool:
    return any(type(each) is Tensor and each.isnan().any() for each in tensors_in(value))
