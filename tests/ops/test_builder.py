import errno
import fcntl
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support.file_systems import refuse
from tests.support.sampling import slow
from zerofit.ops import builder
from zerofit.ops.kernels import CpuKernels, load_kernels
from zerofit.ops.toolchain import Compiler, OpUnavailable, cpu_recipe, find_cxx, instruction_sets

BUILD = """
import ctypes
from zerofit.ops import builder, toolchain
print(ctypes.CDLL(str(builder.find_or_build(toolchain.cpu_recipe(""), toolchain.find_cxx))).zf_update.__name__)
"""
TRAIN_TWICE = """
import torch, zerofit
for _ in range(2):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(model.weight)
    engine = zerofit.initialize(model, {"optimizer": {"type": "AdamW", "params": {"lr": 0.25}}})
    engine.backward(engine(torch.ones(1)))
    engine.step()
    print(engine.kernels, round(model.weight.item(), 5))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    folder = tmp_path / "a cache with $pace"
    monkeypatch.setenv("ZEROFIT_CACHE", str(folder))
    return folder


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Installs a compiler that runs the given shell lines before each real compilation."""

    def install(lines):
        script = tmp_path / "cxx"
        script.write_text(f'#!/bin/sh\nif [ "$1" != --version ]; then\n{lines}\nfi\nexec {shutil.which("c++")} "$@"\n')
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return install


def start_build(**options):
    return subprocess.Popen([sys.executable, "-c", BUILD], stdout=subprocess.PIPE, text=True, **options)


def test_eight_ranks_build_one_whole_library(cache, compiler, tmp_path):
    compiler(f"echo >> {tmp_path}/runs")
    builds = [start_build() for _ in range(8)]
    assert [build.communicate()[0] for build in builds] == ["zf_update\n"] * 8
    assert (tmp_path / "runs").read_text() == "\n"
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP], ids=errno.errorcode.get)
def test_eight_ranks_build_at_once_where_there_are_no_locks(cache, monkeypatch, code):
    """Its compiler copies the source, and only once all eight are under way."""
    together, run_ninja = threading.Barrier(8, timeout=60), builder._run_ninja
    monkeypatch.setattr(builder, "_run_ninja", lambda *arguments: (together.wait(), run_ninja(*arguments)))
    monkeypatch.setattr(fcntl, "flock", partial(refuse, code))
    recipe, copier = replace(cpu_recipe(""), flags=()), Compiler(("sh", "-c", 'cp "$0" "$2"'), "1")
    with ThreadPoolExecutor(8) as ranks:
        built = list(ranks.map(lambda _: builder.find_or_build(recipe, lambda: copier).read_bytes(), range(8)))
    assert built == [(builder.SOURCES / recipe.source).read_bytes()] * 8
    assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]


@pytest.mark.slow
def test_killed_build_blocks_nobody_and_publishes_nothing(cache, compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    stalled = tmp_path / "stalled"
    stall = f"echo half > op.so; echo $$ > {stalled}.new; mv {stalled}.new {stalled}; exec sleep 200"
    compiler(f"[ -e {stalled} ] || {{ {stall}; }}")
    with start_build() as first:
        while not stalled.exists():
            assert first.poll() is None
            time.sleep(0.02)
        first.kill()
    try:  # its compiler is still running
        assert not list(cache.glob("*.so"))
        assert start_build().communicate()[0] == "zf_update\n"
        assert sorted(path.suffix for path in cache.iterdir()) == [".lock", ".so"]
    finally:
        os.kill(int(stalled.read_text()), signal.SIGKILL)


def test_cache_key_follows_source_compiler_and_flags(tmp_path, monkeypatch):
    recipe, cxx = cpu_recipe(""), find_cxx()
    names = {
        builder.library_name(recipe, cxx),
        builder.library_name(recipe, replace(cxx, version="13")),
        builder.library_name(replace(recipe, flags=("-O1",)), cxx),
    }
    monkeypatch.setattr(builder, "SOURCES", shutil.copytree(builder.SOURCES, tmp_path / "csrc"))
    assert builder.library_name(recipe, cxx) in names
    with (tmp_path / "csrc/rules.h").open("a") as header:
        header.write("\n")
    assert len(names | {builder.library_name(recipe, cxx)}) == 4


@pytest.mark.skipif("avx512" not in instruction_sets() or not shutil.which("objdump"), reason="needs x86 and objdump")
@pytest.mark.slow
def test_hosts_with_different_cpus_share_a_cache(monkeypatch):
    def registers(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        code = subprocess.check_output(["objdump", "-d", CpuKernels().path], text=True)
        return {
            width
            for width in ("xmm", "ymm", "zmm")
            if any("sqrtps" in line and width in line for line in code.splitlines())
        }

    assert "zmm" in registers("AVX512")
    assert max(registers("AVX2")) == "ymm"
    assert registers("DEFAULT") == {"xmm"}


@pytest.mark.parametrize("fault", ["no compiler", *slow("cache cannot be written", "compiler fails")])
def test_training_falls_back_to_pytorch_and_says_so_once(cache, compiler, tmp_path, monkeypatch, fault):
    if fault == "no compiler":
        monkeypatch.delenv("CXX", raising=False)
        monkeypatch.setenv("PATH", str(tmp_path))
    elif fault == "cache cannot be written":
        cache.touch()  # unlike a read-only folder, this stops root too
    else:
        compiler("echo unsupported GNU version >&2; exit 1")
    ran = subprocess.run([sys.executable, "-c", TRAIN_TWICE], capture_output=True, text=True)
    assert ran.stdout == "pytorch 0.75\n" * 2, ran.stderr
    assert ran.stderr.count("in place of the compiled ops") == 1
    advice = {
        "no compiler": "Install g++",
        "cache cannot be written": "Set ZEROFIT_CACHE",
        "compiler fails": "unsupported GNU",
    }
    assert advice[fault] in ran.stderr


@pytest.mark.slow
def test_cpu_ops_never_need_cuda(cache, tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "bin/nvcc").chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    assert load_kernels(torch.device("cpu")).sum_squares([torch.full((4,), 3.0)]) == 36


def test_damaged_library_is_named(cache):
    cache.mkdir()
    (cache / builder.library_name(cpu_recipe("sse2"), find_cxx())).write_text("not a library")
    with pytest.raises(OpUnavailable, match="Delete it"):
        CpuKernels("sse2")
