"""The weights of one flat on one rank, and the parameters' view of them."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.transports.base import Transport
from zerofit.comm.transports.shared import SharedTransport
from zerofit.device import Tier, allocate
from zerofit.errors import ZerofitError
from zerofit.zero.guard import nan_of
from zerofit.zero.plan.flats import FlatPlan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.array import ShardedArray
from zerofit.zero.storage.parts import join_parts, scatter_parts
from zerofit.zero.storage.stores import MemoryStore, Store, Tiers
from zerofit.zero.storage.views import KnownViews, Views, give_own_memory
from zerofit.zero.storage.window import Window

Selection = dict["Flat", list[int]]
"""Some parameters, by their flats and their positions there."""
Values = Mapping[Tensor, Tensor | Callable[[Tensor], None]]
"""For some parameters, their first values; or a collective that writes them into a tensor, and so needs no copy."""


class Flat:
    """Owns the compute `weights` and the `master` weights of some parameters. In fp32 the two are one array.

    Both cover the span `local`: this rank's shard, or at stage 0 everything. While the flat is *bound*, the parameters
    are views of `full`. Where weights are resharded, its unit binds it to a borrowed buffer; elsewhere it is bound for
    good, and `weights` is a part of `full`. Its *persistent* parameters have values elsewhere (persistent.py).
    """

    is_absent = False

    def __init__(
        self,
        plan: FlatPlan,
        policy: Policy,
        mesh: Mesh,
        transport: Transport,
        tiers: Tiers,
        values: Values,
    ) -> None:
        """Call it on every rank. A parameter that is not in `values` starts from its own, as the first rank of its
        first stage has them."""
        self.plan, self.layout, self._mesh, self._tiers = plan, plan.layout, mesh, tiers
        self.transport = transport
        """Among the ranks that share its shards."""
        self.names = list(plan.parameters)
        self.parameters: list[Tensor] = list(plan.parameters.values())
        self.is_resharded = policy.reshards_weights
        self.persistent = plan.small if policy.reshards_weights else frozenset()
        self._viewed = [at for at in range(len(self.parameters)) if at not in self.persistent]
        self.viewers = [self.parameters[position] for position in self._viewed]
        """The parameters that view `full` while it is bound."""
        self.splits = [plan.splits.get(parameter) for parameter in self.parameters]
        self.shapes = [
            split.own_shape if split else parameter.shape
            for split, parameter in zip(self.splits, self.parameters, strict=True)
        ]
        self.strides = [torch.empty(shape, device="meta").stride() for shape in self.shapes]
        self.is_original = mesh.is_original(plan.axes) and mesh.stage == plan.stages[0]
        """False where a lower rank has the same shard. A sum or a checkpoint then leaves this one out."""
        self.shard = self.layout.shard(transport.link.rank)
        self.local = self.shard if policy.shard_optimizer else slice(0, self.layout.size)
        self.full: Tensor | None = None
        self._views: list[Tensor] = []
        """While it is bound: one for each viewer, and then the span `local`."""
        self.window = Window()
        self._own_users, self._known_views = 0, KnownViews(0)
        self._fill(values, policy.master_dtype(plan.dtype) if plan.trainable else plan.dtype, policy)

    def _fill(self, values: Values, master_dtype: torch.dtype, policy: Policy) -> None:
        exact = self._receive(values, master_dtype)
        weights = self._place(exact, policy)
        self.weights = self.master = self.array(weights)
        if exact.dtype != self.plan.dtype:
            master = self._tiers.holding(exact[self.local], exact.dtype, policy.state_tier)
            self.master = ShardedArray(self.layout, self.transport, master, rounded=weights)

    def _receive(self, values: Values, dtype: torch.dtype) -> Tensor:
        """The first rank's values of the full flat, not yet rounded to the compute type."""
        exact = allocate(self.layout.size, dtype, self._tiers.device.compute).zero_()
        for position, parameter in enumerate(self.parameters):
            own, view = values.get(parameter, parameter), self.view(exact, position)
            if not isinstance(own, Tensor):
                own(view)
            elif (split := self.splits[position]) and own.shape == split.shape:  # else it is a part already
                view.copy_(scatter_parts(split, own.detach(), self._mesh, exact.device, self.names[position]))
            else:
                view.copy_(own.detach())
            parameter.grad = None
        self.broadcast(exact, self._mesh.first_of(self.plan.stages[0]), f"receiving {self.names[0]}")
        return exact

    def broadcast(self, values: Tensor, source: int, activity: str) -> None:
        """Among all ranks that hold it, where it is split to those with the same part."""
        self._mesh.broadcast(values, source, activity, self.plan.split_axes, self.plan.stages)

    @property
    def replicas(self) -> Transport:
        """The ranks that hold the same shard, and make other parts of its gradient."""
        return self._mesh.replicas(self.plan.axes, self.plan.stages)

    def _place(self, exact: Tensor, policy: Policy) -> Store:
        """Gives the store of the compute weights."""
        dtype = self.plan.dtype
        if not policy.reshards_weights:
            # A copy even in the same type: the broadcast may still hold `exact`, and would be counted among its users.
            self.bind(full := allocate(len(exact), dtype, exact.device).copy_(exact))
            return self._tiers.on_device(full[self.local])
        nan = nan_of(dtype, exact.device)
        self._nans = [nan.expand(self.shapes[position]) for position in self._viewed]
        self.unbind()
        return self._tiers.holding(exact[self.local], dtype, policy.weights_tier, is_weights=True)

    def array(self, store: Store) -> ShardedArray:
        """For any other values that are laid out and sharded as these weights are."""
        return ShardedArray(self.layout, self.transport, store)

    def new_shard(self, dtype: torch.dtype, tier: Tier) -> ShardedArray:
        return self.array(self._tiers.new(self.layout.shard_size, dtype, tier))

    def close(self) -> None:
        """Parameters that are still bound keep their values."""
        self.full, self._views = None, []
        self.window.abandon()
        del self.weights, self.master

    # The parameters' view

    def view(self, full: Tensor, position: int) -> Tensor:
        offset = int(full.storage_offset()) + self.layout.offsets[position]
        return full.as_strided(self.shapes[position], self.strides[position], offset)

    def views(self, full: Tensor) -> list[Tensor]:
        return [self.view(full, position) for position in range(len(self.parameters))]

    def _cut(self, full: Tensor) -> list[Tensor]:
        return [*(self.view(full, position) for position in self._viewed), full[self.local]]

    def bind(self, full: Tensor) -> None:
        """For good."""
        with torch.inference_mode(False):
            self._point_at(full, self._cut(full))

    def bind_borrowed(self, buffer: Tensor) -> None:
        is_as_before = self.window.open(buffer, self._cut) and not self._known_views.has_searched
        self._point_at(self.window.full, self.window.views, is_counted=is_as_before)

    def _point_at(self, full: Tensor, views: list[Tensor], *, is_counted: bool = False) -> None:
        # Assigning `.data` keeps each parameter's identity and its own version counter.
        for parameter, view in zip(self.viewers, views, strict=False):
            parameter.data = view
        self.full, self._views = full, views
        if not is_counted:
            self._own_users, self._known_views = self._users(full) - _slices(full), KnownViews(self._users(full))

    def unbind(self, *, is_retained: bool = False) -> None:
        # Code that gets past the guard then reads NaN, and not a buffer that another unit has borrowed.
        for parameter, nan in zip(self.viewers, self._nans, strict=True):
            parameter.data = nan
        if is_retained:
            self.window.abandon()
        elif self.full is not None:
            self.window.close()
        self.full, self._views = None, []

    def has_outside_views(self) -> bool:
        """Whether any tensor but the parameters and the engine's own still looks into `full`."""
        return self.full is not None and self._users(self.full) - _slices(self.full) > self._own_users

    def _users(self, full: Tensor) -> int:
        return torch_internals.storage_users(full) - self.window.lasting_views

    def keep_writes(self, clean: Tensor | None = None) -> None:
        """Take into `weights` what was written to `full`.

        With a `clean` copy of the shard as it arrived, an unchanged one is not written back.
        """
        if self.full is None:
            return
        # Compared as integers, because a NaN differs from itself.
        if clean is None or not torch.equal(clean.view(torch.int64), self._views[-1].view(torch.int64)):
            self._write_back(self.full)

    def _write_back(self, full: Tensor) -> None:
        self.weights.store.write_all(self._views[-1])

    def take_back_assigned(self, views: Views) -> bool:
        """A parameter whose `.data` was assigned becomes a view of `full` again, with its new values. Gives whether
        there was one."""
        if (full := self.full) is None:
            return False
        addresses, expected = list(map(Tensor.data_ptr, self.viewers)), list(map(Tensor.data_ptr, self._views[:-1]))
        if addresses == expected:
            return False
        assigned = [at for at, now, before in zip(self._viewed, addresses, expected, strict=True) if now != before]
        found = self._known_views.current(full, views, self._users(full) + len(assigned))
        give_own_memory(found, [self.view(full, position) for position in assigned])
        for position in assigned:
            self.rebind(position, self.view(full, position))
        self._known_views.remember(full, found, set(self.parameters), self._users(full))
        return True

    def rebind(self, position: int, view: Tensor) -> None:
        """The view takes the parameter's values, and the parameter the view."""
        parameter = self.parameters[position]
        found, expected = ((tuple(each.shape), each.dtype, each.device) for each in (parameter, view))
        if found != expected:
            raise ZerofitError(
                f"{self.names[position]} changed from {expected} to {found} after zerofit.initialize. "
                "Resize, cast and move the model before that call."
            )
        parameter.data = view.copy_(parameter.detach())

    def after_writing(self) -> None:
        """When all ranks have written their shards."""

    def move_weights(self, move: Callable[[Tensor], Tensor], tier: Tier) -> None:
        """To other memory, which `move` gives."""
        store = self.weights.store
        assert isinstance(store, MemoryStore)
        if self.is_resharded or self.full is None:
            store.relocate(move(store.memory), tier)
        else:
            self.take_back_assigned(Views())
            self.bind(full := move(self.full))
            store.relocate(full[self.local], tier)

    # Parameters as the user knows them: in their shapes, and with their parts joined

    def full_tensors(self, array: ShardedArray, positions: Iterable[int]) -> Iterator[tuple[int, Tensor]]:
        """A collective, for many parameters at once. The tensors may be views of the array."""
        full = array.all_gather(f"gathering {self.names[0]}") if self._is_in_first_stage else None
        for position in positions:
            yield position, self._joined(position, None if full is None else self.view(full, position), array.dtype)

    def full_tensor(self, array: ShardedArray, position: int, activity: str) -> Tensor:
        """A collective. A copy."""
        part = array.all_gather_one(position, activity).view(self.shapes[position]) if self._is_in_first_stage else None
        return self._joined(position, part, array.dtype)

    @property
    def _is_in_first_stage(self) -> bool:
        """Of those that hold it. That one gathers, and sends the result to all others."""
        return self._mesh.stage == self.plan.stages[0]

    def _joined(self, position: int, part: Tensor | None, dtype: torch.dtype) -> Tensor:
        split, name = self.splits[position], self.names[position]
        if part is None:
            shape = split.shape if split else self.shapes[position]
            full = torch.empty(shape, dtype=dtype, device=self._tiers.device.compute)
        else:
            full = join_parts(split, part, self._mesh, name) if split else part
        self._mesh.pipeline.broadcast(full, self.plan.stages[0], f"sharing {name} with the other pipeline stages")
        return full

    def set_weight(self, position: int, values: Tensor) -> None:
        """Every rank has the `values`, so each also renews its own full weights."""
        self.master.assign(position, values)
        if self.full is not None:
            self.view(self.full, position).copy_(values)


def _slices(full: Tensor) -> int:
    """Up to a constant, the engine's own. Each holds the base, where a view of a parameter holds that instead."""
    return torch_internals.holders_of(torch_internals.base_of(full))


class MappedFlat(Flat):
    """A flat in shared memory. `weights` is this rank's shard of it, and `full` a private view of all of it.

    So an update reaches every rank with no copy, while a user's write stays on its rank, as on any other
    transport: `p.mul_(2)` on each of two ranks must not make it four times as large.

    `share_memory()`, or sending the model to another process, moves `full` out of the mapping. It is then a copy.
    """

    transport: SharedTransport

    def _place(self, exact: Tensor, policy: Policy) -> Store:
        shared, private = self.transport.allocate_weights(self.layout.size, self.plan.dtype)
        self.bind(private)
        self._shared, self._address = shared, private.data_ptr()
        return self._tiers.on_device(shared[self.local].copy_(exact[self.local]))

    def _write_back(self, full: Tensor) -> None:
        if full.data_ptr() != self._address:
            super()._write_back(full)
        elif self.transport.weights.was_written(full):
            super()._write_back(full)
            self.transport.weights.discard_writes(full)

    def after_writing(self) -> None:
        if self.full is not None and self.full.data_ptr() != self._address:
            self.full.copy_(self._shared)

    def close(self) -> None:
        super().close()
        del self._shared

    def set_weight(self, position: int, values: Tensor) -> None:
        self.master.assign(position, values)
