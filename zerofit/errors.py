"""The errors that zerofit raises on purpose. Each message names the cause and the fix."""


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
