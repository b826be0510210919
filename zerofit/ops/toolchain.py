"""Which compiler builds an op, and with which flags."""

import os
import platform
import shlex
import shutil
import subprocess
from dataclasses import dataclass


class OpUnavailable(Exception):
    """An op cannot be built or loaded here. The message says why, and what would help."""


# Without fused multiply-adds, every instruction set and every loop tail computes the same bits.
_CPU_FLAGS = (
    *("-std=c++17", "-O3", "-fPIC", "-shared", "-pthread", "-fvisibility=hidden"),
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"),
)
_INSTRUCTION_SETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        "avx512": ("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512"),
        "avx2": ("-mavx2",),
        "sse2": (),
    },
    "aarch64": {"neon": ()},
    "arm64": {"neon": ()},
}


@dataclass(frozen=True)
class Recipe:
    """All that decides an op's machine code, apart from the compiler."""

    name: str
    source: str
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def instruction_sets() -> dict[str, tuple[str, ...]]:
    """The flags for each instruction set of this architecture, the baseline last."""
    return _INSTRUCTION_SETS.get(platform.machine(), {"generic": ()})


def cpu_recipe(instruction_set: str) -> Recipe:
    known = instruction_sets()
    name = instruction_set if instruction_set in known else list(known)[-1]
    return Recipe(f"cpu-{name}", "cpu.cpp", _CPU_FLAGS + known[name])


def io_recipe() -> Recipe:
    return Recipe("io", "io.cpp", _CPU_FLAGS)


def cuda_recipe(major: int, minor: int) -> Recipe:
    # Machine code and no PTX: a driver older than the compiler can run the first, but cannot compile the second.
    architecture = f"sm_{major}{minor}"
    return Recipe(f"cuda-{architecture}", "cuda.cu", ("--std=c++17", "--fmad=false", f"-arch={architecture}"))


def _identify(command: list[str]) -> Compiler | None:
    program = shutil.which(command[0])
    if program is None:
        return None
    try:
        asked = subprocess.run([program, *command[1:], "--version"], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return Compiler((program, *command[1:]), asked.stdout.strip()) if asked.returncode == 0 else None


def find_cxx() -> Compiler:
    if chosen := os.environ.get("CXX", "").strip():
        if compiler := _identify(shlex.split(chosen)):
            return compiler
        raise OpUnavailable(f"CXX is {chosen!r}, which does not run. Set it to a C++17 compiler, or unset it.")
    for name in ("c++", "g++", "clang++"):
        if compiler := _identify([name]):
            return compiler
    raise OpUnavailable("There is no C++ compiler. Install g++ or clang++, or set CXX.")
