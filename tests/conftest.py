import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import hypothesis
import pytest
import torch

from tests.support.ranks import DEVICE, Ranks
from tests.support.sampling import sample
from tests.support.transports import BOTH_KINDS

REPOSITORY = Path(__file__).parent.parent
STARTUP = REPOSITORY / "tests/support/startup"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--whole-matrix", action="store_true", help="every row of every matrix, and the slow tests")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--whole-matrix"):
        return
    files, kept = defaultdict(list), set()
    for item in items:
        if not item.get_closest_marker("slow"):
            files[item.path].append(item)
    for file in files.values():
        rows = [(item.originalname, item.callspec.params if hasattr(item, "callspec") else {}) for item in file]
        kept.update(file[index] for index in sample(rows))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


def pytest_configure(config):
    is_whole = config.getoption("--whole-matrix")
    os.environ["GENERATED_MODELS"] = "150" if is_whole else "12"
    if not is_whole and str(STARTUP) not in os.environ.get("PYTHONPATH", ""):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
        os.environ["OMP_NUM_THREADS"] = "1"  # a script's idle threads would spin on the other worker's core
    if DEVICE == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    else:
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that an import cannot start CUDA in a fork server
        os.environ["USE_HUB_KERNELS"] = "0"  # transformers would download them
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"  # cuDNN would round fp32 to 10 bits


@pytest.fixture(scope="session", autouse=True)
def private_op_cache(tmp_path_factory):
    """One for all workers of a run, and for a run that a test starts."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["ZEROFIT_CACHE"] = os.environ.setdefault("ZEROFIT_TEST_CACHE", str(folder / "ops"))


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
def several(ranks_of, pytestconfig):
    """For tests in which all ranks do the same. A third rank doubles their cost."""
    return ranks_of(3 if pytestconfig.getoption("--whole-matrix") else 2)


@pytest.fixture
def four(ranks_of):
    return ranks_of(4)


@pytest.fixture(params=[1, 2, 3], ids="{}ranks".format)
def ranks(request, ranks_of):
    return ranks_of(request.param)


@pytest.fixture
def new_ranks(request):
    """For tests that count what a process holds. What earlier tests left in it could be freed between two counts."""
    for name in {"one", "two", "three", "four", "several", "ranks"} & {*request.fixturenames}:
        request.getfixturevalue(name).close()


@pytest.fixture(params=BOTH_KINDS)
def transport(request):
    return request.param


@pytest.fixture
def zerofit_command():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "zerofit", *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)

    return run
