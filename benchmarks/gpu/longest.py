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
_HOST = {"device": "cpu", "pin_memory": True}


class Longest(NamedTuple):
    tokens: int
    result: Result | None
    is_limit: bool
    """False if the time ran out first."""


def search(attempt: Callable[[int], Result | None], first: int) -> Longest:
    """It doubles the length until a step fails, and then halves the gap, to within an eighth."""
    fits, fails, best = 0, 0, None
    while not fails or fails - fits > max(fits // 8, first):
        tokens = (fits + fails) // 2 if fails else max(2 * fits, first)
        try:
            result = attempt(tokens)
        except JobFailed as error:
            if best and str(error).startswith("stopped after"):
                return Longest(fits, best, is_limit=False)
            raise
        fits, fails, best = (tokens, fails, result) if result else (fits, tokens, best)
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
                name, functools.partial(search, functools.partial(_attempt, check, contestant), first)
            )
            if found and (result := found.result):
                tokens = f"{found.tokens:,}{'' if found.is_limit else ' or more'}"
                cells = name, tokens, f"{result.seconds[0]:.1f}", f"{result.peak_bytes / GIB:.1f}"
                check.write(f"| {' | '.join(cells)} | {result.losses[0]:.3f} |")
            elif found:
                check.fail(name, f"not even {first} tokens fit")
    check.write("")
