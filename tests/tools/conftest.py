import os

import pytest

from tests.compat.conftest import become_aliased
from tests.support.ranks import Ranks, fork_server
from tests.tools.jobs import RANKS
from tests.tools.material import write_all

_WITH_TOOLS = fork_server("tests.tools.preload")


@pytest.fixture(scope="session")
def material(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("material"))


@pytest.fixture(scope="session")
def in_new_ranks(private_op_cache, material):
    """Runs a function in processes of its own, since Trainer leaves its mode in the environment."""

    def prepare(rank):
        become_aliased(rank)
        os.environ.update(MASTER_PORT="0", TORCHELASTIC_RUN_ID="test", HF_HUB_OFFLINE="1")
        import datasets

        datasets.config.HF_DATASETS_CACHE = material / f"cache{rank}"

    def run(function):
        ranks = Ranks(RANKS, prepare, bare=True, server=_WITH_TOOLS)
        try:
            return ranks.run(function)
        finally:
            ranks.close()

    return run
