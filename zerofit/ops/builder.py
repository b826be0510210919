"""Builds an op once for each combination of source, compiler, flags and processor. C++ is built with ninja."""

import contextlib
import fcntl
import hashlib
import os
import platform
import secrets
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import ninja

from zerofit.ops.toolchain import Compiler, OpUnavailable, Recipe

SOURCES = Path(__file__).parent / "csrc"
PREBUILT = Path(__file__).parent / "prebuilt"
_BUILD_SECONDS = 600


def cache_directory() -> Path:
    if chosen := os.environ.get("ZEROFIT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "zerofit"


def library_name(recipe: Recipe, compiler: Compiler | None = None, suffix: str = ".so") -> str:
    """A prebuilt library is named without its compiler, which the user's machine need not have."""
    digest = hashlib.sha256(repr((recipe, compiler, platform.system(), platform.machine())).encode())
    for source in sorted(SOURCES.iterdir()):
        digest.update(source.read_bytes())
    return f"{recipe.name}-{digest.hexdigest()[:16]}{suffix}"


def find_or_build(recipe: Recipe, find_compiler: Callable[[], Compiler]) -> Path:
    if (prebuilt := PREBUILT / library_name(recipe)).exists():
        return prebuilt
    compiler = find_compiler()
    library = cache_directory() / library_name(recipe, compiler)
    return cached(library, lambda: build(recipe, compiler, library))


def cached(library: Path, make: Callable[[], None]) -> Path:
    """`make` must `store` the file. Several processes may call it at once."""
    if library.exists():
        return library
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock when its owner dies, so a killed build blocks nobody.
        with library.with_suffix(".lock").open("a") as lock:
            with contextlib.suppress(OSError):  # it only saves work, and Lustre may be mounted without locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                make()
    except OSError as error:
        raise OpUnavailable(
            f"The cache {library.parent} cannot be written ({error.strerror}). Set ZEROFIT_CACHE to a writable folder."
        ) from error
    return library


def store(library: Path, code: bytes) -> None:
    """So that `library` is whole or absent, however many processes store it at once."""
    unfinished = library.with_suffix(f".{secrets.token_hex(8)}.new")
    try:
        with unfinished.open("wb") as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())
        if not library.exists():  # on a network file system, replacing it would harm a host that has loaded it
            unfinished.replace(library)
    finally:
        unfinished.unlink(missing_ok=True)


def build(recipe: Recipe, compiler: Compiler, library: Path) -> None:
    """Outside the cache, where nobody could tell a killed build's folder from one that another host is using."""
    with tempfile.TemporaryDirectory(prefix="zerofit-build-") as name:
        folder = Path(name)
        for source in SOURCES.iterdir():
            shutil.copyfile(source, folder / source.name)
        command = shlex.join([*compiler.command, *recipe.flags]).replace("$", "$$")
        rules = f"rule compile\n  command = {command} $in -o $out\nbuild op.so: compile {recipe.source}\n"
        (folder / "build.ninja").write_text(rules)
        _run_ninja(folder, compiler)
        store(library, (folder / "op.so").read_bytes())


def _run_ninja(folder: Path, compiler: Compiler) -> None:
    # The package's own binary first: an environment that is not activated has it off the PATH.
    program = shutil.which("ninja", path=ninja.BIN_DIR) or shutil.which("ninja")
    if program is None:
        raise OpUnavailable("ninja is missing. Run `pip install ninja`.")
    try:
        ran = subprocess.run([program], cwd=folder, capture_output=True, errors="replace", timeout=_BUILD_SECONDS)
    except subprocess.TimeoutExpired:
        raise OpUnavailable(f"{compiler.command[0]} did not finish in {_BUILD_SECONDS} s.") from None
    if ran.returncode:
        output = (ran.stdout + ran.stderr).strip()[-1500:]
        raise OpUnavailable(f"{compiler.command[0]} failed. A newer compiler may help. It said:\n{output}")
