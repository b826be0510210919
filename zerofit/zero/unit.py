"""What happens to one unit in a step. At stage 3, with the numbers of the sections below:

forward:   1 unshard, 2 compute, 3 reshard
backward:  1 unshard, 2 compute, 4 start to reduce, 3 reshard
step:      5 update
"""

from collections import deque
from collections.abc import Container
from enum import Enum, auto
from typing import NamedTuple, Protocol

from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.transports.base import Wait
from zerofit.device import Transfer
from zerofit.zero.debug_log import DebugLog
from zerofit.zero.guard import Guard
from zerofit.zero.plan.flats import UnitPlan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.accumulator import Accumulator
from zerofit.zero.storage.flat import Flat
from zerofit.zero.storage.pool import Pools
from zerofit.zero.storage.views import Views


class State(Enum):
    SHARDED = auto()
    GATHERING = auto()
    UNSHARDED = auto()


class GatherHook(Protocol):
    """Lets a flat's weights travel in another form than they are computed in. build.py chooses one for each flat.

    It applies to stage 3's gathers for forward and backward, and not to what the user or a checkpoint reads. A rank's
    own shard does not go through it, so with a lossy form the ranks compute with slightly different weights.
    """

    def before_gather(self, flat: Flat, shard: Tensor) -> Tensor:
        """From this rank's shard: a new tensor with a row for each rank of the group, in which this rank's is filled
        in. The all-gather fills in the others. With offload, the current stream is the one that brings the shard."""

    def after_gather(self, flat: Flat, rows: Tensor, shards: Tensor) -> None:
        """Fill in `shards`, a part of the full weights with one shard in each row, from the `rows` that arrived.

        It is called for the ranks below this one and for those above, once the parameters view the full weights.
        """


class _Gather(NamedTuple):
    """One flat's all-gather, under way."""

    flat: Flat
    buffer: Tensor
    rows: Tensor | None
    """What travels in the buffer's place, if a hook applies."""
    waits: list[Wait]

    def wait(self) -> None:
        for wait in self.waits:
            wait()


class Unit:
    """Parameters that are gathered and reduced together, usually one transformer block. It owns their flats and
    accumulators, and the buffers that it has borrowed for their full weights.

        SHARDED --unshard()--> GATHERING --wait_for_unshard()--> UNSHARDED --reshard()--> SHARDED

    That cycle is for stage 3. Where the policy does not reshard weights, a unit is UNSHARDED for good.

    What always holds:
    - Only an UNSHARDED unit's parameters have values, persistent ones aside (storage/persistent.py).
    - In that cycle, its parameters wear the guard unless it is *held*, so any use but the expected ones is noticed.
    - All ranks of its group start its collectives in the same order.

    A unit decides nothing. The unsharder and the reducer say when this rank needs a gather or a reduction, and the
    sequencer has it started on all ranks. So a rank may also gather a unit that it has already, or does not need.
    """

    def __init__(
        self,
        index: int,
        plan: UnitPlan,
        flats: list[Flat],
        accumulators: dict[Flat, Accumulator],
        gather_hooks: dict[Flat, GatherHook],
        policy: Policy,
        pools: Pools,
        guard: Guard,
        log: DebugLog,
    ) -> None:
        self.index, self.name, self.module = index, plan.name, plan.module
        self.flats, self.accumulators, self._gather_hooks = flats, accumulators, gather_hooks
        self.gathered_flats = [flat for flat in flats if flat.viewers]
        """Those that have more than persistent parameters."""
        self._policy, self._guard, self._log = policy, guard, log
        self._pools = {flat: pools.of(flat.plan) for flat in flats}
        self.packed = plan.packed
        # A wrapper is guarded beside its parts, since it reads those where no guard sees it.
        viewers = dict.fromkeys(each for flat in flats for each in flat.viewers)
        self._viewers = [*viewers | {weight: None for weight, parts in plan.packed.items() if parts[0] in viewers}]
        self.gather_activity = f"gathering the weights of {self.name}"
        self.reduce_activity = f"reducing the gradients of {self.name}"

        self._gathers: deque[list[_Gather]] = deque()
        """Those under way, oldest first."""
        self._buffers: list[Tensor] = []
        """While it is unsharded, one for each flat."""
        self._holds = 0
        self._may_be_written = False
        self._clean_shards: dict[Flat, Tensor] = {}
        self._reductions: list[Wait] = []

    @property
    def state(self) -> State:
        if self._buffers or not self._policy.reshards_weights:
            return State.UNSHARDED
        return State.GATHERING if self._gathers else State.SHARDED

    # 1. Unshard, for forward and again for backward

    def unshard(self) -> None:
        """Start to gather the full weights, into borrowed buffers. Nothing waits yet, so this can be a prefetch."""
        self._log.write(self.name, "gather started")
        gathers = [
            self._all_gather(flat, self._borrow(flat), self._gather_hooks.get(flat)) for flat in self.gathered_flats
        ]
        self._gathers.append(gathers)

    def wait_for_unshard(self) -> None:
        """Finish the oldest gather, and point the parameters at what it brought."""
        self._bind(self._gathers.popleft())

    def discard_gather(self) -> None:
        """Finish the oldest gather, which turned out to be only for other ranks, or a wrong prefetch."""
        for gather in self._gathers.popleft():
            gather.wait()  # until then the collective owns the buffer
            self._pools[gather.flat]["gather"].give(gather.buffer)
        self._log.write(self.name, "gather discarded")

    def unshard_now(self) -> None:
        """Outside a pass, after a rendezvous, on all ranks at once. If it is unsharded already, it is refreshed."""
        self._log.write(self.name, "gather started")
        if self._buffers:
            for flat, buffer in zip(self.gathered_flats, self._buffers, strict=True):
                self._all_gather(flat, buffer, None).wait()
                if flat.full is not None and flat.full.data_ptr() != buffer.data_ptr():  # share_memory() has moved it
                    flat.full.copy_(buffer)
        else:
            self._bind(
                [self._all_gather(flat, self._borrow(flat, briefly=False), None) for flat in self.gathered_flats]
            )

    def _borrow(self, flat: Flat, *, briefly: bool = True) -> Tensor:
        return self._pools[flat]["gather"].take(flat.layout.size, briefly=briefly)

    def _all_gather(self, flat: Flat, buffer: Tensor, hook: GatherHook | None) -> _Gather:
        store = flat.weights.store
        on_device = store.memory_in("device")
        if on_device is not None and not hook:
            return _Gather(flat, buffer, None, [flat.transport.all_gather(buffer, on_device, self.gather_activity)])
        # An offloaded shard is first copied to its place in the buffer, on a stream of its own.
        own_part = buffer[flat.shard]
        shard, copying = (own_part, store.read(0, own_part)) if on_device is None else (on_device, Transfer())
        if flat.layout.ranks == 1 and not hook:
            return _Gather(flat, buffer, None, [copying.wait])

        def start() -> _Gather:
            if not hook:
                wait = flat.transport.all_gather(buffer, shard, self.gather_activity)
                return _Gather(flat, buffer, None, [wait, copying.wait])
            rows = hook.before_gather(flat, shard)
            wait = flat.transport.all_gather(rows.view(-1), rows[flat.transport.link.rank], self.gather_activity)
            own_part.copy_(shard)
            return _Gather(flat, buffer, rows, [wait, copying.wait])

        # The collective is queued behind that copy, so the host waits for neither.
        return copying.then(start)

    def _bind(self, gathers: list[_Gather]) -> None:
        for gather in gathers:
            gather.wait()  # on a GPU this only makes the compute stream wait
        with torch_internals.unguarded():
            for flat, buffer, rows, _ in gathers:
                flat.bind_borrowed(buffer)  # each parameter's `.data` becomes a view of it
                if rows is not None:
                    self._fill_in(flat, buffer, rows)
        self._buffers = [gather.buffer for gather in gathers]
        self._log.write(self.name, "unsharded")

    def _fill_in(self, flat: Flat, buffer: Tensor, rows: Tensor) -> None:
        # The hook never gets this rank's own shard. That must stay exact, since `reshard` writes it back.
        rank, shards = flat.transport.link.rank, buffer.view(flat.layout.ranks, -1)
        for others in (slice(0, rank), slice(rank + 1, None)):
            if len(rows[others]):
                self._gather_hooks[flat].after_gather(flat, rows[others], shards[others])

    # 2. Compute, while the unit is held

    @property
    def is_held(self) -> bool:
        return self._holds > 0

    def hold(self) -> None:
        """Keep it unsharded, and let its parameters be used like any others. Holds nest."""
        self._holds += 1
        if self._holds == 1:
            self.take_guard_off()
        if not self._may_be_written:
            self._may_be_written = True
            if self._policy.weights_tier != "device":
                self._copy_clean_shards()

    def _copy_clean_shards(self) -> None:
        """Writing offloaded weights back after every pass would cost as much as reading them."""
        for flat in self.gathered_flats:
            if flat.full is not None:
                clean = self._pools[flat]["clean"].take(flat.layout.shard_size)
                self._clean_shards[flat] = clean.copy_(flat.full[flat.shard])

    def let_go(self) -> None:
        """It stays unsharded until the unsharder reshards it."""
        self._holds -= 1
        if not self._holds:
            self.put_guard_on()

    def put_guard_on(self) -> None:
        self._guard.put_on(self._viewers)

    def take_guard_off(self) -> None:
        self._guard.take_off(self._viewers)

    # 3. Reshard

    @property
    def is_retained(self) -> bool:
        """Whether it must stay unsharded: something holds it, or has a view of its weights."""
        return self._holds > 0 or any(map(Flat.has_outside_views, self.gathered_flats))

    def prepare_to_reshard(self) -> bool:
        """Keeps what was written. False if it is retained."""
        if self.is_retained:
            return False
        was_assigned = self._may_be_written and self.keep_writes()
        return not (was_assigned and self.is_retained)  # a parameter whose `.data` was assigned hid a view until now

    def reshard(self) -> None:
        """Release the full weights. Nothing is sent: each rank still has its shard."""
        with torch_internals.unguarded():
            for flat, buffer in zip(self.gathered_flats, self._buffers, strict=True):
                flat.unbind()
                self._pools[flat]["gather"].give(buffer)
        self._buffers = []
        self._log.write(self.name, "resharded")

    def keep_writes(self) -> bool:
        """Copy this rank's part of the full weights back to its shard. A pass may have written to them, and through
        `.data` that leaves no trace. Gives whether some parameter's `.data` had been assigned."""
        self._may_be_written, was_assigned = self.is_held, False
        with torch_internals.unguarded():
            for flat in self.gathered_flats:
                clean = self._clean_shards.pop(flat, None)
                was_assigned |= flat.take_back_assigned(Views())
                flat.keep_writes(clean)
                if clean is not None:
                    self._pools[flat]["clean"].give(clean)
        return was_assigned

    # 4. Reduce what backward has added to the accumulators

    @property
    def has_unsent_gradients(self) -> bool:
        return any(accumulator.has_unsent for accumulator in self.accumulators.values())

    def reduce(self, wanted: bool) -> None:
        """Start the reduce-scatter, after which each rank has its shard of the gradient's sum over the group."""
        self._log.write(self.name, "reduction started" if wanted else "reduction started, for another rank")
        self._reductions = [each.send(wanted, self.reduce_activity) for each in self.accumulators.values()]

    def wait_for_reduction(self) -> None:
        reductions, self._reductions = self._reductions, []
        for wait in reductions:
            wait()
        self._log.write(self.name, "reduced")

    # 5. Update. Between `prepare_update` and `share_weights`, step/updater.py runs the optimizer over all units.

    def prepare_update(self, updated: Container[Flat]) -> list[Wait]:
        """At stage 0 every rank updates everything, so it needs the other shards of the gradient too. Usually an
        all-reduce has brought them."""
        accumulators = [each for flat, each in self.accumulators.items() if flat in updated]
        if accumulators:
            self._log.write(self.name, "updated")
        if self._policy.shard_optimizer:
            return []
        return [_share(each.flat, each.for_update.load(), "gradients") for each in accumulators if not each.is_complete]

    def share_weights(self, flats: list[Flat]) -> list[Wait]:
        """Where every rank keeps a copy of the full weights, start to gather all shards into it. At stage 3 the next
        `unshard` brings them."""
        if self._policy.shard_weights or self._policy.maps_weights or not flats:
            return []
        self._log.write(self.name, "gather of the new weights started")
        return [_share(flat, flat.full, "new weights") for flat in flats if flat.full is not None]

    def close(self) -> None:
        """Resharded weights are lost. The parameters keep the guard, whose reader now says so."""
        if self._policy.reshards_weights:
            with torch_internals.unguarded():
                for flat in self.flats:
                    flat.unbind(is_retained=True)
            self.put_guard_on()
        self._gathers.clear()
        self._pools.clear()
        self._clean_shards.clear()
        self._buffers, self._reductions = [], []
        for accumulator in self.accumulators.values():
            accumulator.close()
        for flat in self.flats:
            flat.close()


def _share(flat: Flat, full: Tensor, what: str) -> Wait:
    return flat.transport.all_gather(full, full[flat.shard], f"sharing the {what} of {flat.names[0]}")
