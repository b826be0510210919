"""The passes of `train_batch` and `eval_batch` in a pipeline: this rank's part of the schedule."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.checkpoint.state import random_state
from zerofit.comm.ordering.intents import Failure
from zerofit.comm.ordering.sequencer import CallKey
from zerofit.comm.roll_call import name_ranks
from zerofit.config.mesh import PIPELINE_AXES, TENSOR_AXES
from zerofit.engine.data.batches import map_tensors
from zerofit.engine.step.backward import BackwardPasses
from zerofit.engine.step.stage import Stage
from zerofit.engine.step.weighted import EVALUATE, TRAIN, MicroBatches, Weights
from zerofit.errors import RankError, ZerofitError
from zerofit.parallel.checks import checksum_of
from zerofit.parallel.pipeline.channel import Channel, Message
from zerofit.parallel.pipeline.schedule import Action, Receive, Schedule, Send
from zerofit.parallel.pipeline.seeds import Seeds, draw_seed
from zerofit.parallel.pipeline.stage_pass import StagePass
from zerofit.parallel.pipeline.weight_gradients import Product
from zerofit.zero.init.replicated import share_buffers

_program_of = functools.lru_cache(maxsize=16)(Schedule.program_of)


class _Batch(NamedTuple):
    """What the ranks tell each other before the passes."""

    pipeline: int
    """The rank of its first stage."""
    micro_batches: int
    checksum: int
    seed: int | None


class _Outcome(NamedTuple):
    """And after them."""

    failure: Failure | None
    changed_buffers: list[str]


def run_in_stages(stage: Stage, micro_batches: MicroBatches, weights: Weights, passes: BackwardPasses | None) -> None:
    """Call it on every rank; without `passes` to evaluate. After an error on any, all raise, and have no gradient."""
    model, buffers, call = stage.model, stage.around.outer_buffers, TRAIN if passes else EVALUATE
    with model.alone(call):
        model.world.link.clear_error()  # or a later death would be put down to one that the script has caught
        number, seed = _agree(call, stage, micro_batches)
        run, copies = _Run(stage, micro_batches, weights, passes, seed), buffers.copies()
        run.follow(Schedule.of(stage.config.pipeline, number, trains=bool(passes)))
        mine = _Outcome(Failure.of(run.error) if run.error else None, buffers.changed_since(copies))
        outcomes = model.control.all_gather(call, mine)
        stages = {rank: model.mesh.shape.index(rank, PIPELINE_AXES) for rank in reversed(outcomes)}
        changed_in = {name: its for rank, its in stages.items() for name in outcomes[rank].changed_buffers}
        share_buffers(model.table.module, changed_in, model.mesh.pipeline)
    if not (failed := {rank: Failure(*each.failure) for rank, each in outcomes.items() if each.failure}):
        return
    if passes:
        model.reducer.clear()
    try:
        if run.error and not isinstance(run.error, RankError):
            raise run.error
    finally:
        run.error = None  # its traceback leads back here, and holds the activations
    rank = min(failed, key=lambda rank: failed[rank].kind == RankError.__name__)  # the cause, and not who heard of it
    raise RankError(f"{name_ranks([rank], model.mesh.shape.per_stage)} failed with {failed[rank].summary}")


def _agree(call: str, stage: Stage, micro_batches: MicroBatches) -> tuple[int, int]:
    """Gives the most micro-batches that any pipeline has, and this one's seed."""
    model, mesh = stage.model, stage.model.mesh
    first, leader = (mesh.shape.group_of(mesh.rank, axes)[0] for axes in (PIPELINE_AXES, PIPELINE_AXES | TENSOR_AXES))
    with torch.random.fork_rng([], enabled=call == EVALUATE):  # an evaluation must not change the training
        seed = draw_seed()
    mine = _Batch(first, micro_batches.number, _checksum(micro_batches.batch), seed if mesh.rank == first else None)
    reports = model.control.all_gather(call, mine)
    for rank, report in reports.items():
        if report[:3] != reports[report.pipeline][:3]:
            raise ZerofitError(
                f"Ranks {report.pipeline} and {rank} are stages of one pipeline, but passed different batches to "
                f"{call}. Use engine.dataloader(), or divide the data by engine.data_parallel_rank and seed its "
                "random transforms with that."
            )
    number = max(report.micro_batches for report in reports.values())
    if call == TRAIN and stage.config.batch_sizes(model.world.size).accumulation < stage.config.pipeline.stages:
        stage.config.check_micro_batches(number)  # else this is an epoch's short last batch
    return number, (reports[leader].seed or 0) + mine.checksum * (call == EVALUATE)


def _checksum(batch: Any) -> int:
    tensors: list[Tensor] = []
    map_tensors(lambda value: tensors.append(value) if isinstance(value, Tensor) else None, batch)
    with torch.enable_grad():  # without, it would leave out all but the tokens
        return int(sum(checksum_of(tensor, tensor.device).to(tensors[0].device) for tensor in tensors))


@dataclass
class _InFlight:
    """A micro-batch in a virtual stage, from its forward to its last gradient."""

    stage_pass: StagePass
    path: int
    """The sequencer's, by which it knows the backward pass."""
    loss: tuple[Tensor, Tensor | float] | None = None
    products: list[Product] = field(default_factory=list)


class _Run:
    """What always holds: the ranks of a stage make the same calls of the sequencer, and a pipeline's ranks the same
    transfers. So a rank with no such micro-batch, or after an error, goes through the schedule with nothing in it."""

    def __init__(
        self, stage: Stage, micro_batches: MicroBatches, weights: Weights, passes: BackwardPasses | None, seed: int
    ) -> None:
        self._stage, self._micro_batches, self._weights, self._passes = stage, micro_batches, weights, passes
        self._model, self._sequencer, self._seed = stage.model, stage.model.world.sequencer, seed
        self._in_flight: dict[tuple[int, int], _InFlight] = {}
        self.error: Exception | None = None
        self._is_stopped = False
        """By an error, here or in another stage."""

    def follow(self, schedule: Schedule) -> None:
        link, reducer, device = self._model.world.link, self._model.reducer, self._model.world.device
        randomness = random_state.capture(device, 0)
        try:
            with self._stage.apart():
                self._follow(schedule)
            if self._passes and not self._is_stopped:
                reducer.send_remaining()  # while the earlier stages still compute
        except BaseException as error:
            if not link.failure:
                link.abort_after(error, "was stopped in its pipeline's schedule, which ends the engine")
            raise
        finally:
            random_state.restore(randomness, device, 0)

    def _follow(self, schedule: Schedule) -> None:
        channel = Channel(self._model.mesh.pipeline, self._model.world.device)
        program, result = _program_of(schedule, self._model.mesh.stage), None
        for step in program:
            if isinstance(step, Send):
                channel.send(result, step.peer)
                result = None
            elif isinstance(step, Receive):
                channel.start_receiving(step.action, step.peer)
            else:
                arrived = channel.take(step) if schedule.needs(step) else Message((), ())
                exists = step.micro_batch < self._micro_batches.number
                self._is_stopped |= exists and not arrived
                # A later stage sends its gradient first, and has time to reduce afterwards.
                before_step = step is program[-1] and step.virtual_stage == 0
                result = self._attempt(step, arrived if exists and not self._is_stopped else None, before_step)
        channel.finish()

    def _attempt(self, action: Action, arrived: Message | None, before_step: bool) -> Message | None:
        try:
            if action.kind == "forward":
                return self._forward(action, arrived)
            return self._backward(action, arrived, before_step)
        except Exception as error:
            shape = self._model.mesh.shape
            if shape.tensor * shape.sequence_size > 1:  # the group's other ranks may be waiting in a collective
                self._model.control.report_failure(error)
            if self._model.world.link.failure:
                raise
            self.error, self._is_stopped = self.error or error, True
            self._in_flight.clear()
            return None

    def _forward(self, action: Action, arrived: Message | None) -> Message | None:
        (_, virtual, index), device = action, self._model.world.device
        self._sequencer.forget_path()
        with self._forward_call(virtual):
            if not arrived:
                return None
            stage_pass = StagePass(self._stage.around, virtual, arrived, Seeds(self._seed, index, device))
            with self._stage.running(stage_pass, virtual):
                # `loss_fn` may change it in place, while other passes have it or its neighbours.
                result = stage_pass.run(functools.partial(self._micro_batches.run, index, device, on_a_copy=True))
            loss = self._micro_batches.loss_and_count(index, result) if stage_pass.is_last else None
        if self._passes:
            self._in_flight[virtual, index] = _InFlight(stage_pass, self._sequencer.path, loss)
        elif loss:
            self._weights.add(*loss)
        return None if stage_pass.is_last else result

    def _forward_call(self, virtual_stage: int) -> AbstractContextManager[None]:
        """Around all of `loss_fn`, whose own calls end at the cut with an exception."""
        model, triggers = self._model, self._model.triggers
        if not triggers and model.mesh.shape.expert == 1:
            return nullcontext()
        kind = f"engine {model.number} virtual stage {virtual_stage} {bool(self._passes)}"
        return self._sequencer.forward_call(CallKey(kind, str(triggers and triggers.unsharder.unsharded())))

    def _backward(self, action: Action, arrived: Message | None, before_step: bool) -> Message | None:
        assert self._passes
        (kind, virtual, index), put_off = action, self._stage.weight_gradients
        is_last_use = kind == "weights" or not put_off
        find: Callable[..., _InFlight | None] = self._in_flight.pop if is_last_use else self._in_flight.get
        found = find((virtual, index), None) if arrived else None
        if action == Action("backward", len(self._stage.around.plan.starts) - 1, 0):
            self._weights.agree_on_unit(found.loss[1] if found and found.loss else 0)
        self._sequencer.path = found.path if found else 0
        self._sequencer.note_path(kind)
        with self._passes.passing(before_step):
            if not (arrived and found):
                return None
            if kind == "weights":
                while found.products:
                    found.products.pop(0).add_up()
                return None
            with put_off.into(found.products) if put_off else nullcontext():
                self._run_autograd(found, arrived)
        return Message(None, found.stage_pass.incoming.take_gradients())

    def _run_autograd(self, found: _InFlight, arrived: Message) -> None:
        assert self._passes
        if found.loss:
            (loss, count), found.loss = found.loss, None
            self._passes.weighted(loss, self._weights.add(loss, count)).backward()
        else:
            found.stage_pass.outgoing.backward(arrived.tensors)
