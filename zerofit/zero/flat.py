"""The weights of one flat on one rank, and the parameters' view of them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zerofit import torch_internals
from zerofit.comm.shared_transport import SharedTransport
from zerofit.comm.transport import Transport, Wait
from zerofit.device import allocate, lasting_copy
from zerofit.errors import ZerofitError
from zerofit.ops import fallback
from zerofit.zero.plan import FlatPlan
from zerofit.zero.policy import Policy


class Flat:
    """`weights` and `master` cover the span `owned`: this rank's shard, or everything if it keeps all of both.

    The parameters are views of `whole`. Where weights are sharded, `whole` is borrowed, and None in between.
    """

    def __init__(self, plan: FlatPlan, policy: Policy, transport: Transport, device: torch.device) -> None:
        self.plan, self.layout, self._transport = plan, plan.layout, transport
        self.names = list(plan.parameters)
        self.parameters: list[Tensor] = list(plan.parameters.values())
        self.shapes = [parameter.shape for parameter in self.parameters]
        self.strides = [torch.empty(shape, device="meta").stride() for shape in self.shapes]
        self.shard = self.layout.shard(transport.link.rank)
        self.owned = self.shard if policy.shard_optimizer else slice(0, self.layout.size)
        self.whole: Tensor | None = None
        self._addresses: list[int] = []
        self._storage_users = 0

        exact = self._first_ranks_values(policy.master_dtype(plan.dtype) if plan.trainable else plan.dtype, device)
        self.weights = self._place(exact, policy)
        self.master = self.weights if exact.dtype == plan.dtype else lasting_copy(exact[self.owned], exact.dtype)

    def _place(self, exact: Tensor, policy: Policy) -> Tensor:
        if not policy.releases_weights:
            whole = exact if exact.dtype == self.plan.dtype else lasting_copy(exact, self.plan.dtype)
            self.bind(whole)
            return whole[self.owned]
        # Code that gets past the guard of a released parameter reads NaN, not freed memory.
        nan = torch.full((), torch.nan, dtype=self.plan.dtype, device=exact.device)
        self._placeholders = [nan.expand(shape) for shape in self.shapes]
        self.unbind()
        return lasting_copy(exact[self.owned], self.plan.dtype)

    def _first_ranks_values(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        values = allocate(self.layout.size, dtype, device).zero_()
        for position, parameter in enumerate(self.parameters):
            self.view(values, position).copy_(parameter.detach())
            parameter.grad = None
        self._transport.broadcast(values, 0, f"receiving {self.names[0]}")
        return values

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

    def keep_writes(self) -> None:
        """Take into `weights` what was written to the parameters, in place or by assigning `.data`."""
        if self.whole is None:
            return
        for position, parameter in enumerate(self.parameters):
            if parameter.data_ptr() != self._addresses[position]:
                self._take_back(self.whole, position, parameter)
        self._write_back(self.whole)

    def _write_back(self, whole: Tensor) -> None:
        if self.weights.data_ptr() != whole[self.owned].data_ptr():
            self.weights.copy_(whole[self.owned])

    def _take_back(self, whole: Tensor, position: int, parameter: Tensor) -> None:
        view = self.view(whole, position)
        found, expected = ((tuple(t.shape), t.dtype, t.device) for t in (parameter, view))
        if found != expected:
            raise ZerofitError(
                f"{self.names[position]} changed from {expected} to {found} after zerofit.initialize. "
                "Resize, cast and move the model before that call."
            )
        parameter.data = view.copy_(parameter.detach())

    def sync_master(self) -> None:
        if self.has_copy:
            fallback.adopt_written_weights(self.master, self.weights)

    def gather_into(self, whole: Tensor, activity: str) -> Wait:
        return self._transport.all_gather(whole, self.weights, activity)


class MappedFlat(Flat):
    """A flat in shared memory. `weights` is this rank's shard of it, and `whole` a private view of all of it.

    So an update reaches every rank with no copy, while a user's write stays on its rank, as on any other
    transport: `p.mul_(2)` on each of two ranks must not make it four times as large.
    """

    _transport: SharedTransport

    def _place(self, exact: Tensor, policy: Policy) -> Tensor:
        shared, private = self._transport.allocate_weights(self.layout.size, self.plan.dtype)
        self.bind(private)
        return shared[self.owned].copy_(exact[self.owned])

    def _write_back(self, whole: Tensor) -> None:
        if self._transport.weights.was_written(whole):
            self.weights.copy_(whole[self.owned])
            self._transport.weights.discard_writes(whole)


@dataclass(eq=False)
class Unit:
    index: int
    name: str
    module: nn.Module
    flats: list[Flat]
