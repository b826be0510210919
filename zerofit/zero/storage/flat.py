"""The weights of one flat on one rank, and the parameters' view of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.mesh import Mesh
from zerofit.comm.transports.base import Transport, Wait
from zerofit.comm.transports.shared import SharedTransport
from zerofit.device import allocate
from zerofit.errors import ZerofitError
from zerofit.ops import fallback
from zerofit.zero.plan.memory_plan import FlatPlan
from zerofit.zero.plan.policy import Policy
from zerofit.zero.storage.quantised import Quantised
from zerofit.zero.storage.stores import Store, Tiers


class Flat:
    """`weights` and `master` cover the span `owned`: this rank's shard, or everything if it keeps all of both.

    The parameters are views of `whole`. Where weights are sharded, `whole` is borrowed, and None in between.
    """

    def __init__(
        self,
        plan: FlatPlan,
        policy: Policy,
        mesh: Mesh,
        transport: Transport,
        tiers: Tiers,
        values: Mapping[Tensor, Tensor],
    ) -> None:
        """A parameter that is not in `values` starts from its own. Rank 0's count."""
        self.plan, self.layout, self._transport, self._tiers = plan, plan.layout, transport, tiers
        self.names = list(plan.parameters)
        self.parameters: list[Tensor] = list(plan.parameters.values())
        self.splits = [plan.splits.get(parameter) for parameter in self.parameters]
        self.is_original = mesh.is_original(split=bool(plan.splits))
        self.quantised: Quantised | None = None
        """Gathers for a pass go through this, if there is one."""
        self.shapes = [
            split.shape_of(split.index) if split else parameter.shape
            for split, parameter in zip(self.splits, self.parameters, strict=True)
        ]
        self.strides = [torch.empty(shape, device="meta").stride() for shape in self.shapes]
        self.shard = self.layout.shard(transport.link.rank)
        self.owned = self.shard if policy.shard_optimizer else slice(0, self.layout.size)
        self.whole: Tensor | None = None
        self._addresses: list[int] = []
        self._storage_users = 0

        dtype = policy.master_dtype(plan.dtype) if plan.trainable else plan.dtype
        exact = allocate(self.layout.size, dtype, tiers.device.compute).zero_()
        for position, parameter in enumerate(self.parameters):
            whole, split = values.get(parameter, parameter).detach(), self.splits[position]
            part = split.scatter(whole, mesh, exact.device, self.names[position]) if split else whole
            self.view(exact, position).copy_(part)
            parameter.grad = None
        mesh.broadcast(exact, 0, f"receiving {self.names[0]}", split=bool(plan.splits))
        self.weights = self._place(exact, policy)
        self.master = (
            self.weights if dtype == plan.dtype else tiers.holding(exact[self.owned], dtype, policy.state_tier)
        )

    def _place(self, exact: Tensor, policy: Policy) -> Store:
        dtype = self.plan.dtype
        if not policy.releases_weights:
            whole = exact if exact.dtype == dtype else allocate(len(exact), dtype, exact.device).copy_(exact)
            self.bind(whole)
            return self._tiers.on_device(whole[self.owned])
        # Code that gets past the guard of a released parameter reads NaN, not freed memory.
        nan = torch.full((), torch.nan, dtype=dtype, device=exact.device)
        self._placeholders = [nan.expand(shape) for shape in self.shapes]
        self.unbind()
        return self._tiers.holding(exact[self.owned], dtype, policy.weights_tier)

    @property
    def has_copy(self) -> bool:
        """Whether the compute weights are a rounded copy of the master weights."""
        return self.master is not self.weights

    def view(self, whole: Tensor, position: int) -> Tensor:
        offset = int(whole.storage_offset()) + self.layout.offsets[position]
        return whole.as_strided(self.shapes[position], self.strides[position], offset)

    def bind(self, whole: Tensor) -> None:
        # Assigning `.data` keeps each parameter's identity and its own version counter.
        with torch.inference_mode(False):
            self.whole = whole
            for position, parameter in enumerate(self.parameters):
                parameter.data = self.view(whole, position)
        self._addresses = [parameter.data_ptr() for parameter in self.parameters]
        self._storage_users = torch_internals.storage_users(whole)

    def unbind(self) -> None:
        self.whole = None
        for parameter, placeholder in zip(self.parameters, self._placeholders, strict=True):
            parameter.data = placeholder

    def has_outside_views(self) -> bool:
        """Whether any tensor but the parameters still looks into `whole`."""
        return self.whole is not None and torch_internals.storage_users(self.whole) > self._storage_users

    def keep_writes(self, clean: Tensor | None = None) -> None:
        """Take into `weights` what was written to the parameters, in place or by assigning `.data`.

        With a `clean` copy of the shard as it arrived, an unchanged one is not written back.
        """
        if self.whole is None:
            return
        for position, parameter in enumerate(self.parameters):
            if parameter.data_ptr() != self._addresses[position]:
                self._take_back(self.whole, position, parameter)
        if clean is None or not torch.equal(clean.view(torch.int64), self.whole[self.owned].view(torch.int64)):
            self._write_back(self.whole)

    def _write_back(self, whole: Tensor) -> None:
        self.weights.write(0, whole[self.owned]).wait()

    def _take_back(self, whole: Tensor, position: int, parameter: Tensor) -> None:
        view = self.view(whole, position)
        found, expected = ((tuple(t.shape), t.dtype, t.device) for t in (parameter, view))
        if found != expected:
            raise ZerofitError(
                f"{self.names[position]} changed from {expected} to {found} after zerofit.initialize. "
                "Resize, cast and move the model before that call."
            )
        parameter.data = view.copy_(parameter.detach())

    def load_master(self) -> Tensor:
        """On the device, with what the user wrote to the compute weights. It may be a copy."""
        master = self.master.load()
        if self.has_copy:
            fallback.adopt_written_weights(master, self.weights.load())
        return master

    def save_master(self, master: Tensor) -> None:
        self.master.write(0, master).wait()
        if self.has_copy:
            self.weights.write(0, master.to(self.plan.dtype)).wait()

    def key_of(self, position: int, key: str) -> str:
        """In a checkpoint, for this rank's part of the tensor `key`."""
        return split.key_of(key) if (split := self.splits[position]) else key

    def gather_into(self, whole: Tensor, activity: str, *, exact: bool) -> Wait:
        transport = self._transport if exact else self.quantised or self._transport
        if (shard := self.weights.memory_in("device")) is not None:
            return transport.all_gather(whole, shard, activity)
        fetch = self.weights.read(0, shard := whole[self.shard])
        if self.layout.ranks == 1:
            return fetch.wait
        gathered = fetch.then(lambda: transport.all_gather(whole, shard, activity))

        def wait() -> None:
            gathered()
            fetch.wait()

        return wait


class MappedFlat(Flat):
    """A flat in shared memory. `weights` is this rank's shard of it, and `whole` a private view of all of it.

    So an update reaches every rank with no copy, while a user's write stays on its rank, as on any other
    transport: `p.mul_(2)` on each of two ranks must not make it four times as large.
    """

    _transport: SharedTransport

    def _place(self, exact: Tensor, policy: Policy) -> Store:
        shared, private = self._transport.allocate_weights(self.layout.size, self.plan.dtype)
        self.bind(private)
        return self._tiers.on_device(shared[self.owned].copy_(exact[self.owned]))

    def _write_back(self, whole: Tensor) -> None:
        if self._transport.weights.was_written(whole):
            super()._write_back(whole)
            self._transport.weights.discard_writes(whole)


@dataclass(eq=False)
class Unit:
    index: int
    name: str
    module: nn.Module
    flats: list[Flat]
