import pytest

from tests.checkpoint.importing.runs import use_deepspeed
from tests.compat.conftest import aliased  # noqa: F401
from tests.support.ranks import Ranks


@pytest.fixture(scope="session")
def deepspeed_ranks():
    """The pool of this size in whose processes `import deepspeed` gives the real one."""
    pools = {}
    yield lambda size: pools.setdefault(size, Ranks(size, use_deepspeed, bare=True))
    for pool in pools.values():
        pool.close()
