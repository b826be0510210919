"""Moving flat tensors between ranks. A `full` tensor is one equal shard for each rank, side by side.

All ranks must start the same operations in the same order. Until the returned function has been called, the
operation owns the tensors that it was given. On a GPU that call orders streams and does not block the host.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from zerofit import torch_internals
from zerofit.comm.link import GroupLink, Link
from zerofit.device import allocate

_TAG = 4

Wait = Callable[[], None]
Deliver = Callable[[Sequence[Tensor]], None]
"""Takes tensors that add up to this rank's shard of a sum. The first is its own part of the input."""


def _as_bytes(tensor: Tensor) -> Tensor:
    # Every backend can move bytes; none can move every dtype.
    return tensor.view(torch.uint8)


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor).flatten() if tensor.is_complex() else tensor


class Transport:
    """torch.distributed's own collectives: what NCCL runs. Gathers and reductions each have a group, and so a
    stream, to themselves, so that a gather that compute waits for never queues behind a reduction."""

    needs_inbox = False

    def __init__(self, link: Link | GroupLink, gathers: Any = None, reductions: Any = None) -> None:
        """Without groups of its own it uses the link's."""
        self.link, self._gathers, self._reductions = link, gathers, reductions

    @property
    def process_group(self) -> Any:
        """For collectives that torch makes itself, as DTensor does."""
        return self._gathers or self.link.group

    def writing_weights(self) -> AbstractContextManager[None]:
        """Around code in which each rank writes its shard of the weights. Enter it on every rank.

        Here no rank can see another's memory, so there is nothing to wait for.
        """
        return nullcontext()

    def allocate(self, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A long-lived buffer that will be sent from."""
        return allocate(size, dtype, device)

    def all_gather(self, full: Tensor, shard: Tensor, activity: str) -> Wait:
        """Fill `full` with each rank's shard. `shard` may be this rank's own part of `full`."""
        with self.link.blaming(None, activity):
            work = torch_internals.all_gather_flat(_as_bytes(full), _as_bytes(shard), self.process_group, True)
        return lambda: self._wait(work, activity)

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        """`deliver` runs by the end of the wait. `inbox` has room for a shard from each peer, if `needs_inbox`."""
        mine = full.chunk(self.link.size)[self.link.rank]
        with self.link.blaming(None, activity):
            work = torch_internals.reduce_scatter_flat(
                _as_real(mine), _as_real(full), group=self._reductions or self.link.group, async_op=True
            )

        def finish() -> None:
            self._wait(work, activity)
            deliver([mine])

        return finish

    def swap_parts(self, received: Tensor, sent: Tensor, activity: str) -> Wait:
        """Each rank gets its shard of every rank's `sent`."""
        with self.link.blaming(None, activity):
            work = dist.all_to_all_single(received, sent, group=self._reductions or self.link.group, async_op=True)
        return lambda: self._wait(work, activity)

    def start_all_reduce(self, tensor: Tensor, activity: str) -> Wait:
        with self.link.blaming(None, activity):
            work = dist.all_reduce(_as_real(tensor), group=self._reductions or self.link.group, async_op=True)
        return lambda: self._wait(work, activity)

    def all_reduce(self, tensor: Tensor, activity: str) -> None:
        if self.link.size == 1:
            return
        with self.link.blaming(None, activity):
            dist.all_reduce(tensor, group=self._reductions or self.link.group)

    def broadcast(self, tensor: Tensor, source: int, activity: str) -> None:
        if self.link.size == 1 or not tensor.numel():
            return
        with self.link.blaming(None, activity):
            dist.broadcast(_as_bytes(tensor.view(-1)), group=self.process_group, group_src=source)

    def send(self, tensor: Tensor, peer: int, activity: str) -> Wait:
        """For two ranks alone. Both must start their transfers, in either direction, in one order."""
        return self._between_two(dist.isend, tensor, peer, activity)

    def receive(self, tensor: Tensor, peer: int, activity: str) -> Wait:
        return self._between_two(dist.irecv, tensor, peer, activity)

    def _between_two(self, start: Callable[..., Any], tensor: Tensor, peer: int, activity: str) -> Wait:
        if not tensor.numel():
            return lambda: None
        operation = dist.P2POp(start, _as_bytes(tensor.view(-1)), group=self.process_group, tag=_TAG, group_peer=peer)
        with self.link.blaming(None, activity):
            (work,) = dist.batch_isend_irecv([operation])  # unbatched, NCCL would make a communicator in mid-run
        return lambda: self._wait(work, activity)

    def all_to_all(self, outgoing: Sequence[Tensor], sizes: Sequence[int], activity: str) -> Sequence[Tensor]:
        """Send one flat tensor to each rank, and receive one of the given length from each."""
        if self.link.size == 1:
            return outgoing
        sent = torch.cat(list(outgoing))
        return self.exchange(sent, [part.numel() for part in outgoing], sizes, activity).split(list(sizes))

    def exchange(self, sent: Tensor, sent_sizes: Sequence[int], sizes: Sequence[int], activity: str) -> Tensor:
        """`all_to_all` for parts that lie side by side."""
        received, width = sent.new_empty(sum(sizes)), sent.element_size()
        received_bytes, sent_bytes = [size * width for size in sizes], [size * width for size in sent_sizes]
        with self.link.blaming(None, activity):
            dist.all_to_all_single(
                _as_bytes(received), _as_bytes(sent), received_bytes, sent_bytes, group=self.process_group
            )
        return received

    def _wait(self, work: Any, activity: str) -> None:
        with self.link.blaming(None, activity):
            work.wait()
