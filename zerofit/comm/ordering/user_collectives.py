"""Tells the sequencer of each collective that the user's code starts inside a pass, as SyncBatchNorm does.

A rank that waited in such a collective would serve nobody, and a rank that still needs a gather or a reduction would
never get there. So it first serves, until all ranks of that collective have arrived.
"""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import torch.distributed as dist

from zerofit import torch_internals
from zerofit.comm.ordering.intents import UserCollective
from zerofit.comm.ordering.sequencer import Sequencer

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
    "barrier": "barrier monitored_barrier_",
}

IsOwn = Callable[[dist.ProcessGroup], bool]
"""Tells zerofit's groups from the user's."""

# torch takes one observer for an operator. A world whose link has failed can still be there when the next begins.
_watched: dict[Sequencer, IsOwn] = {}
_observing = ExitStack()


def watch(sequencer: Sequencer, is_own: IsOwn) -> None:
    if not _watched:
        observers = {op: functools.partial(_before, name) for name, ops in _OPERATORS.items() for op in ops.split()}
        _observing.callback(torch_internals.observe_collectives(observers))
    _watched[sequencer] = is_own


def stop_watching(sequencer: Sequencer) -> None:
    _watched.pop(sequencer, None)
    if not _watched:
        _observing.close()


def _before(name: str, group: dist.ProcessGroup) -> None:
    for sequencer, is_own in list(_watched.items()):
        if not sequencer.threads.is_in_call or is_own(group) or group.size() == 1:
            continue
        if group.size() == dist.get_world_size():
            sequencer.wait_for_collective(UserCollective(name))
        else:
            ranks = sorted(dist.get_process_group_ranks(group))
            sequencer.wait_for_collective(UserCollective(name, ranks, dist.get_rank()))
