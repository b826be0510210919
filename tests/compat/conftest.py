import os
import sys
from unittest import mock

import pytest
import torch.distributed as dist

import zerofit
from tests.support.ranks import DEVICE, Ranks
from tests.support.transports import LateTransport
from zerofit.comm.world import World


def become_aliased(rank):
    size = str(dist.get_world_size())
    os.environ.update(RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    zerofit.compat.install()
    if DEVICE == "cpu":  # what GPUs get: weights that are really released, and collectives that end late
        mock.patch.object(World, "_open_transport", lambda world: LateTransport(world.link)).start()
        mock.patch("zerofit.comm.transports.shared.SharedTransport.open", return_value=None).start()
    sys.stdout = open(os.devnull, "w")  # noqa: PTH123, SIM115


@pytest.fixture(scope="session")
def aliased(private_op_cache):
    """The pool of this size in whose processes `import deepspeed` gives zerofit."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size, become_aliased, bare=True))
    for pool in pools.values():
        pool.close()
