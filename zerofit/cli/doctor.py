"""`zerofit doctor`: what to paste into a bug report."""

import argparse
import platform
import textwrap
import time
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from zerofit.version import __version__

Row = tuple[str, str]


def add_to(commands: Any) -> None:
    help_text = "report versions, devices, compilers and the state of the ops, and build the ops"
    commands.add_parser("doctor", help=help_text, description=help_text).set_defaults(run=_run)


def _versions() -> Iterator[Row]:
    yield "zerofit", __version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    for package in ("torch", "pydantic", "ninja", "transformers", "accelerate"):
        try:
            yield package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield package, "not installed"


def _devices() -> Iterator[Row]:
    import cpuinfo
    import torch

    from zerofit.launcher.memory import total_host_bytes
    from zerofit.launcher.resources import usable_cores

    name = cpuinfo.get_cpu_info().get("brand_raw", platform.machine())
    memory = total_host_bytes() / 2**30
    yield ("cpu", f"{name}, {usable_cores()} cores, {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GiB")
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    if not torch.cuda.is_available():
        yield "cuda", "no GPU is visible" if torch.version.cuda else "this build of torch has no CUDA"
    backends = (name for name in ("gloo", "nccl") if torch.distributed.is_backend_available(name))
    yield "backends", ", ".join(backends)


def _compilers() -> Iterator[Row]:
    from zerofit.ops.nvrtc import find_nvrtc
    from zerofit.ops.toolchain import OpUnavailable, find_cxx

    for name, find in (("c++", find_cxx), ("nvrtc", find_nvrtc)):
        try:
            compiler = find()
            first_line = compiler.version.partition("\n")[0]
            yield name, f"{compiler.command[0]}: {first_line}"
        except OpUnavailable as error:
            yield name, str(error)


def _cuda_kernels() -> str:
    import torch

    from zerofit.ops import nvrtc
    from zerofit.ops.kernels import load_kernels
    from zerofit.ops.toolchain import cuda_recipe

    if torch.cuda.is_available():
        return f"{load_kernels(torch.device('cuda')).name}, built by {nvrtc.find_nvrtc().version}"
    nvrtc.find_or_build(hopper := cuda_recipe(9, 0))
    return f"{hopper.name}, built by {nvrtc.find_nvrtc().version}, with no GPU to run on"


def _ops() -> Iterator[Row]:
    import torch

    from zerofit.ops.builder import cache_directory
    from zerofit.ops.file_io import CompiledQueue
    from zerofit.ops.kernels import load_kernels
    from zerofit.ops.toolchain import OpUnavailable

    yield "cache", str(cache_directory())
    loaders = {
        "cpu kernels": lambda: load_kernels(torch.device("cpu")).name,
        "cuda kernels": _cuda_kernels,
        "disk I/O": lambda: CompiledQueue(1, 4096).close() or "io",  # type: ignore[func-returns-value]
    }
    for name, load in loaders.items():
        start = time.perf_counter()
        try:
            yield name, f"ready ({load()}, {time.perf_counter() - start:.1f} s to build or load)"
        except OpUnavailable as error:
            yield name, f"falls back to PyTorch. {error}"


def _run(_options: argparse.Namespace) -> int:
    for title, rows in (("Versions", _versions), ("Devices", _devices), ("Compilers", _compilers), ("Ops", _ops)):
        print(title)
        for name, text in rows():
            print(f"  {name:<14}{textwrap.indent(text, ' ' * 16).lstrip()}", flush=True)
    return 0
