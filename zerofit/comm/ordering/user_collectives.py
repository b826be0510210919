"""Tells the sequencer of each collective that the user's code starts, as SyncBatchNorm or a contrastive loss does.

A rank that waited in such a collective would serve nobody, and a rank that still needs a gather or a reduction would
never get there. So it first serves, until all ranks of that collective have arrived.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch.distributed as dist

from zerofit import torch_internals
from zerofit.comm.link import Link
from zerofit.comm.ordering.intents import UserCollective
from zerofit.comm.ordering.sequencer import Sequencer
from zerofit.errors import ZerofitError

# The operators behind torch.distributed's functions, with the names of those. Not send and recv: their pairs may come
# in any order.
_OPERATORS = {
    "all_reduce": "allreduce_ allreduce_coalesced_",
    "all_gather": "allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_",
    "reduce_scatter": "reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_",
    "all_to_all": "alltoall_ alltoall_base_",
    "broadcast": "broadcast_",
    "reduce": "reduce_",
    "gather": "gather_",
    "scatter": "scatter_",
    "barrier": "barrier",
    "monitored_barrier": "monitored_barrier_",
}


class _Watcher(NamedTuple):
    sequencer: Sequencer
    link: Link
    is_own: Callable[[dist.ProcessGroup], bool]

    def before(self, name: str, group: dist.ProcessGroup) -> None:
        sequencer, link, threads = self.sequencer, self.link, self.sequencer.threads
        if self.is_own(group) or group.size() == 1:
            return
        spans_world = group.size() == link.size
        in_passes = sequencer.stage and (threads.is_driving or threads.is_in_call)
        if in_passes and not set(dist.get_process_group_ranks(group)) <= set(sequencer.stage or ()):
            raise ZerofitError(
                f"The model or loss_fn starts its own {name} over several pipeline stages, which run each micro-batch "
                "at different times. Move it out of loss_fn; to weight by tokens, return (loss, count)."
            )
        if threads.is_in_call:
            ranks = None if spans_world else sorted(dist.get_process_group_ranks(group))
            sequencer.wait_for_collective(UserCollective(name, ranks, None if spans_world else link.rank))
        # Outside a pass nothing says that the ranks beyond a smaller group will come to a round.
        elif spans_world and threads.is_driving and sequencer.serves_between_passes and name != "monitored_barrier":
            with link.waiting_up_to(torch_internals.timeout_of(group) or link.timeout):
                sequencer.wait_for_collective(UserCollective(name))


# torch takes one observer for an operator. A world whose link has failed can still be there when the next begins.
_watchers: dict[Sequencer, _Watcher] = {}
_observing = ExitStack()


def watch(sequencer: Sequencer, link: Link, is_own: Callable[[dist.ProcessGroup], bool]) -> None:
    """`is_own` tells zerofit's groups from the user's."""
    if not _watchers:
        observers = {op: functools.partial(_before, name) for name, ops in _OPERATORS.items() for op in ops.split()}
        _observing.callback(torch_internals.observe_collectives(observers))
    _watchers[sequencer] = _Watcher(sequencer, link, is_own)


def stop_watching(sequencer: Sequencer) -> None:
    _watchers.pop(sequencer, None)
    if not _watchers:
        _observing.close()


def _before(name: str, group: dist.ProcessGroup) -> None:
    if _watchers:
        next(reversed(_watchers.values())).before(name, group)
