"""zerofit as a user installs it, away from this checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.conftest import REPOSITORY

TRAIN = """
import torch, zerofit
engine = zerofit.initialize(torch.nn.Linear(2, 1), {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}})
for _ in range(30):
    engine.backward(loss := (engine(torch.ones(2)) - 1).square())
    engine.step()
print(zerofit.__file__, engine.kernels.partition("-")[0], loss.item() < 1e-6)
"""


@pytest.mark.parametrize("prebuilt", [False, True])
@pytest.mark.slow
def test_installed_wheel_has_its_ops_and_trains(tmp_path, prebuilt):
    source, site, cache = tmp_path / "source", tmp_path / "site", tmp_path / "cache"
    shutil.copytree(REPOSITORY / "zerofit", source / "zerofit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(REPOSITORY / name, source)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        "--target",
        site,
        source,
    ]
    subprocess.run(install, check=True, capture_output=True, env={**os.environ, "ZEROFIT_PREBUILD": str(int(prebuilt))})

    environment = {**os.environ, "PYTHONPATH": str(site), "ZEROFIT_CACHE": str(cache), "CUDA_VISIBLE_DEVICES": ""}
    if prebuilt:
        environment["CXX"] = "no-such-compiler"
    printed = subprocess.check_output([sys.executable, "-c", TRAIN], cwd=tmp_path, env=environment, text=True)
    assert printed == f"{site}/zerofit/__init__.py cpu True\n"
    assert cache.exists() != prebuilt
