import os
import subprocess
import sys
import zlib
from collections import Counter
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.support.ranks import DEVICE, Ranks
from tests.support.transports import BOTH_KINDS

REPOSITORY = Path(__file__).parent.parent
LARGE_MATRIX = 16

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="every case at every stage on both transports")


def pytest_collection_modifyitems(config, items):
    """Of a large matrix, it keeps stage 3 on the transport that GPUs get, and a fixed fifth of the rest."""
    sizes = Counter(item.function for item in items)

    def is_kept(item):
        values = item.callspec.params if sizes[item.function] >= LARGE_MATRIX else {}
        is_hardest = (values.get("stage"), values.get("transport", BOTH_KINDS[0])) == (3, BOTH_KINDS[0])
        return "stage" not in values or is_hardest or not zlib.crc32(item.name.encode()) % 5

    if not config.getoption("--whole-matrix"):
        config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
        items[:] = filter(is_kept, items)


def pytest_configure(config):
    os.environ["GENERATED_MODELS"] = "150" if config.getoption("--whole-matrix") else "60"
    if DEVICE == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session", autouse=True)
def private_op_cache(tmp_path_factory):
    os.environ["ZEROFIT_CACHE"] = str(tmp_path_factory.mktemp("ops"))


@pytest.fixture(scope="session")
def ranks_of(private_op_cache):
    """The pool with this many ranks."""
    pools = {}

    def get(size):
        pools[size] = pools.pop(size, None) or Ranks(size)
        if DEVICE == "cuda":  # an idle rank holds about 1 GiB of the GPU
            for pool in list(pools.values())[:-2]:
                pool.close()
        return pools[size]

    yield get
    for pool in pools.values():
        pool.close()


@pytest.fixture
def one(ranks_of):
    return ranks_of(1)


@pytest.fixture
def two(ranks_of):
    return ranks_of(2)


@pytest.fixture
def three(ranks_of):
    return ranks_of(3)


@pytest.fixture
def four(ranks_of):
    return ranks_of(4)


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def ranks(request, ranks_of):
    return ranks_of(request.param)


@pytest.fixture(params=BOTH_KINDS)
def transport(request):
    return request.param


@pytest.fixture
def zerofit_command():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "zerofit", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)

    return run
