"""The errors that zerofit raises on purpose. Each message names the cause and the fix."""

import re

# torch's allocators for the GPU and the CPU, the libraries that allocate for themselves, and Python.
_OUT_OF_MEMORY = re.compile(r"MemoryError|out of memory|can't allocate memory|_STATUS_ALLOC_FAILED|std::bad_alloc")


class ZerofitError(RuntimeError):
    """zerofit was asked for something that it cannot do correctly."""


class ConfigError(ZerofitError):
    """A config cannot be used as it stands."""


class RankError(ZerofitError):
    """Another rank failed, went away, or is doing something else than this one."""


class CheckpointError(ZerofitError):
    """A checkpoint could not be saved, loaded or exported. Every rank raises it."""


def some_of(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def summarize(error: BaseException) -> str:
    """An exception as short text that can be sent to the other ranks."""
    text = str(error)[:1000]
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def is_out_of_memory(error: BaseException | str) -> bool:
    """By its text, so that it holds for another rank's error too."""
    return bool(_OUT_OF_MEMORY.search(error if isinstance(error, str) else summarize(error)))


def size_text(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
