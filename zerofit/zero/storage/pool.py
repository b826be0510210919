"""The buffers that units borrow while they are gathered or reduced."""

import torch
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.transports.base import Transport
from zerofit.device import Transfer
from zerofit.zero.plan.flats import FlatPlan
from zerofit.zero.plan.memory_plan import Plan, PoolPlan, Purpose


class Pool:
    """A fixed number of slots, each as large as the largest borrower.

    On the CPU, freeing and allocating large buffers costs page faults and fragments the heap, so slots are kept.
    A GPU's caching allocator is a pool already, and lets activations use the memory in between.
    """

    def __init__(self, plan: PoolPlan, transport: Transport, device: torch.device, *, reserved: bool) -> None:
        self._dtype, self._device = plan.dtype, device
        slots = plan.slots if reserved or device.type == "cpu" else 0
        self._free = [transport.allocate(plan.size, plan.dtype, device) for _ in range(slots)]
        self._leaving: list[tuple[Tensor, Transfer]] = []
        self._released: list[int] = []
        self._slots = plan.slots
        self._lent: dict[int, tuple[Tensor, bool]] = {}

    def _allocate(self, size: int) -> Tensor:
        # It outlives an evaluation, and is not an activation to whoever counts those.
        with torch.inference_mode(False), torch_internals.unseen_by_modes():
            return torch.empty(size, dtype=self._dtype, device=self._device)

    def take(self, size: int, *, briefly: bool = True) -> Tensor:
        """Never fails for lack of a slot: an unusual model costs memory, not correctness.

        A buffer that is not borrowed `briefly` takes no slot, so that passes still find theirs.
        """
        if self._leaving and len(self._lent) >= self._slots:
            leaving, transfer = self._leaving.pop(0)
            transfer.wait()
            self.give(leaving)
        is_slot = briefly and bool(self._free)
        buffer = self._free.pop() if is_slot else self._allocate(size)
        self._lent[buffer.data_ptr()] = buffer, is_slot
        if buffer.numel() == size:
            return buffer
        with torch.inference_mode(False):
            return buffer[:size]

    def give(self, borrowed: Tensor) -> None:
        buffer, is_slot = self._lent.pop(borrowed.data_ptr())
        if is_slot:
            self._free.append(buffer)

    def give_after(self, borrowed: Tensor, transfer: Transfer) -> None:
        """The transfer is still reading it. It is waited for when the slot is needed."""
        self._leaving.append((borrowed, transfer))

    def release(self) -> None:
        """Give up the free slots of a GPU, until `reserve`."""
        if self._device.type != "cpu":
            self._released += map(len, self._free)
            self._free.clear()

    def reserve(self) -> None:
        while self._released:
            self._free.append(self._allocate(self._released[-1]))
            self._released.pop()

    def buffers(self) -> list[Tensor]:
        return [*self._free, *(buffer for buffer, _ in self._lent.values())]


class Pools:
    """One engine's, as its plan lists them."""

    def __init__(self, plan: Plan, transport: Transport, device: torch.device) -> None:
        self._plan, reserved = plan, plan.policy.reserves_pool
        self._pools = {key: Pool(each, transport, device, reserved=reserved) for key, each in plan.pools().items()}

    def of(self, flat: FlatPlan) -> dict[Purpose, Pool]:
        """Those from which it borrows."""
        keys = {purpose: self._plan.pool_key(flat, purpose) for purpose in self._plan.purposes_of(flat)}
        return {purpose: self._pools[key] for purpose, key in keys.items()}

    def buffers(self) -> list[Tensor]:
        return [buffer for pool in self._pools.values() for buffer in pool.buffers()]

    def release(self) -> None:
        for pool in self._pools.values():
            pool.release()

    def reserve(self) -> None:
        for pool in self._pools.values():
            pool.reserve()

    def close(self) -> None:
        self._pools.clear()
