"""Compiles the CUDA kernels with NVRTC, which comes with torch's CUDA wheels and needs no toolkit and no GPU."""

from pathlib import Path
from typing import Any

from zerofit.ops import builder
from zerofit.ops.toolchain import Compiler, OpUnavailable, Recipe


def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the first call loads the library
    except (ImportError, RuntimeError) as error:
        raise OpUnavailable(
            "There is no NVRTC. It comes with torch's CUDA wheels, and with `pip install 'cuda-bindings[all]'`."
        ) from error
    return nvrtc


def find_nvrtc() -> Compiler:
    _, major, minor = _bindings().nvrtcVersion()
    return Compiler(("cuda.bindings",), f"NVRTC {major}.{minor}")


def compile_source(recipe: Recipe, output: str = "CUBIN") -> bytes:
    """`output` is "CUBIN" or "PTX"."""
    nvrtc, headers = _bindings(), sorted(builder.SOURCES.glob("*.h"))
    texts, names = [header.read_bytes() for header in headers], [header.name.encode() for header in headers]
    source = (builder.SOURCES / recipe.source).read_bytes()
    _, program = nvrtc.nvrtcCreateProgram(source, recipe.source.encode(), len(headers), texts, names)

    def read(kind: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer := bytearray(size))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(recipe.flags), [flag.encode() for flag in recipe.flags])
        if status:
            said = read("ProgramLog").decode(errors="replace").strip("\0\n")[-1500:]
            raise OpUnavailable(
                f"{find_nvrtc().version} could not build {recipe.name}. A torch that is built for this GPU may help. "
                f"It said:\n{said}"
            )
        return read(output)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def find_or_build(recipe: Recipe) -> Path:
    cubin = builder.cache_directory() / builder.library_name(recipe, find_nvrtc(), ".cubin")
    return builder.cached(cubin, lambda: builder.store(cubin, compile_source(recipe)))
