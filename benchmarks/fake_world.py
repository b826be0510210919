"""Makes this process the last rank of a job of any size. Collectives are NCCL's calls on torch's fake process group,
so they move nothing, and every other rank is taken to say what this one says."""

import cProfile
import json
import os
import pstats
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from zerofit.comm.link import Link
from zerofit.comm.ordering import exchange
from zerofit.comm.transports.base import Transport
from zerofit.comm.world import World


def _agree(_link: Link, payload: bytes, *_: Any) -> bytes:
    return json.dumps(dict.fromkeys(json.loads(payload), 0)).encode()


def _new_group(link: Link, ranks: list[int] | None) -> Any:
    group = dist.new_group(ranks, backend="fake")
    if ranks is None or link.rank in ranks:
        link.groups.append(group)  # or its collectives would be taken for the user's
    return group


@contextmanager
def fake_world(size: int) -> Iterator[None]:
    place = {"RANK": str(size - 1), "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": "1"}
    doubles = (
        mock.patch.dict(os.environ, place),
        mock.patch.object(exchange, "_pass_on", _agree),
        mock.patch("zerofit.comm.link.wait_for_all_ranks"),
        mock.patch.object(Link, "new_group", _new_group),
        mock.patch.object(World, "_open_transport", lambda world: Transport(world.link)),
    )
    dist.init_process_group("fake", rank=size - 1, world_size=size, store=FakeStore())
    with ExitStack() as exits:
        exits.callback(dist.destroy_process_group)
        for double in doubles:
            exits.enter_context(double)
        yield


def count_calls(profile: cProfile.Profile) -> int:
    """Without those that the fake backend makes: in torch 2.16 it is Python, and loops over the ranks.

    On Python 3.13 the profile gives torch's `redispatch` as the caller of its copies.
    """
    stats: Any = pstats.Stats(profile)
    callers = (caller for *_, its_callers in stats.stats.values() for caller in its_callers.items())
    of_backend = (
        n for (file, _, name), (n, *_) in callers if file.endswith("_backends/fake.py") or name == "redispatch"
    )
    return stats.total_calls - sum(of_backend)
