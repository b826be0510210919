"""The part `long`: for each setting, the longest sequence on which a step fits."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

from measuring import table

from gpu.check import Check, JobFailed
from gpu.contestants import Contestant, Result, Workload, measure
from gpu.races import GIB, LLAMA_1B, LLAMA_TINY
from zerofit.errors import is_out_of_memory

# Attention's time grows with the square of the length, so a whole card would take hours to fill.
_MEMORY, _REHEARSED_MEMORY = 16 * GIB, 3 << 19
_FIRST, _REHEARSED_FIRST = 4096, 64
_USABLE = 0.9  # the rest goes to the allocator's fragments
_HOST = {"device": "cpu", "pin_memory": True}


class Longest(NamedTuple):
    tokens: int
    result: Result | None
    is_limit: bool
    """False if the time ran out first."""


def _next_length(peaks: dict[int, int], fails: int, memory: int, first: int) -> int:
    """A long step takes half a minute, so it aims where the last two peaks lead."""
    (shorter, lower), (fits, peak) = [(0, 0), (0, 0), *peaks.items()][-2:]
    aim = 4 * fits
    if shorter and peak > lower:
        aim = min(aim, fits + int((_USABLE * memory - peak) * (fits - shorter) / (peak - lower)))
    if fails and aim >= fails:
        aim = (fits + fails) // 2
    return max(aim, fits + _gap(fits, first)) // first * first


def _gap(fits: int, first: int) -> int:
    return max(fits // 8, first)


def search(attempt: Callable[[int], Result | None], memory: int, first: int) -> Longest:
    """Until a step fails on an eighth more than one that fitted."""
    fits, fails, best, peaks = 0, 0, None, dict[int, int]()
    while not fails or fails - fits > _gap(fits, first):
        tokens = _next_length(peaks, fails, memory, first)
        try:
            result = attempt(tokens)
        except JobFailed as error:
            if best and str(error).startswith("stopped after"):
                return Longest(fits, best, is_limit=False)
            raise
        fits, fails, best = (tokens, fails, result) if result else (fits, tokens, best)
        peaks |= {tokens: result.peak_bytes} if result else {}
    return Longest(fits, best, is_limit=True)


def _attempt(check: Check, contestant: Contestant, tokens: int) -> Result | None:
    llama, memory = (LLAMA_TINY, _REHEARSED_MEMORY) if check.rehearses else (LLAMA_1B, _MEMORY)
    workload = Workload(check.device, llama, (1, tokens), 0, 1, False, memory)
    try:
        return check.call(measure, contestant, workload, seconds=240)
    except JobFailed as error:
        if is_out_of_memory(str(error)):
            return None
        raise


def run(check: Check) -> None:
    memory, first = (_REHEARSED_MEMORY, _REHEARSED_FIRST) if check.rehearses else (_MEMORY, _FIRST)
    header = "", "tokens", "step, s", "peak, GiB", "loss"
    check.write(f"## The longest sequence in {memory / GIB:.3g} GiB\n\n{table(header, [])}")
    tiling = {"loss": True, "mlp": True} | ({"loss_tile_size": 64, "mlp_tile_size": 64} if check.rehearses else {})
    with tempfile.TemporaryDirectory() as folder:
        offload = {"device": "nvme", "nvme_path": folder} if check.rehearses else _HOST
        settings: dict[str, dict[str, Any]] = {
            "recomputed": {"activation_checkpointing": {"enabled": True}},
            "tiled": {"activation_checkpointing": {"enabled": True}, "tiling": tiling},
            "tiled, offloaded": {"activation_checkpointing": {"offload": offload}, "tiling": tiling},
        }
        for name, config in settings.items():
            contestant = Contestant(name, "zerofit", zero={"stage": 3, "offload_optimizer": _HOST}, config=config)
            found = check.attempt(
                name, functools.partial(search, functools.partial(_attempt, check, contestant), memory, first)
            )
            if found and (result := found.result):
                tokens = f"{found.tokens:,}{'' if found.is_limit else ' or more'}"
                cells = name, tokens, f"{result.seconds[0]:.1f}", f"{result.peak_bytes / GIB:.1f}"
                check.write(f"| {' | '.join(cells)} | {result.losses[0]:.3f} |")
            elif found:
                check.fail(name, f"not even {first} tokens fit")
    check.write("")
