"""Questions that take several tables: how many GPUs, which, and how long a sequence."""

from zerofit.errors import ConfigError, ZerofitError
from zerofit.planner.hardware import GPUS
from zerofit.planner.table import Planner

_MOST_RANKS = 4096
_FIRST_LENGTH, _LENGTH_STEP, _LONGEST = 4096, 128, 1 << 24


def least_gpu(size: int) -> str | None:
    """Of the known ones with the least memory that is enough, the fastest."""
    enough = (name for name, gpu in GPUS.items() if gpu.memory_gib * 2**30 >= size)
    return min(enough, key=lambda name: (GPUS[name].memory_gib, -GPUS[name].tflops), default=None)


def least_ranks_without_offload(planner: Planner) -> int:
    """By doubling the scenario's. 0 if no number is enough."""
    scenario = planner.scenario
    for ranks in (
        scenario.ranks << at for at in range(_MOST_RANKS.bit_length()) if scenario.ranks << at <= _MOST_RANKS
    ):
        try:
            rows = planner.table(ranks=ranks).rows
        except ConfigError:  # the config's batch does not serve so many
            break
        if any(row.fits and not row.is_offloaded for row in rows):
            return ranks
        if min(row.device["activations"] + row.device["runtime"] for row in rows) > scenario.device_memory:
            break
    return 0


def longest_sequence(planner: Planner) -> int:
    """For which some row fits, to within 2%. Each length takes a trace, so it aims by the last two peaks."""
    fits, fails, length, last = 0, _LONGEST + _LENGTH_STEP, _FIRST_LENGTH, None
    while fails - fits > (gap := max(fits // 50 // _LENGTH_STEP, 1) * _LENGTH_STEP):
        length = min(max(length // _LENGTH_STEP * _LENGTH_STEP, fits + gap), fails - _LENGTH_STEP)
        table = planner.table(sample_shape=(length,))
        if not all(row.device["activations"] for row in table.rows):  # as past a model's last position
            if length == _LENGTH_STEP:
                raise ZerofitError(f"--seq-len longest needs the activations. {' '.join(table.notes)}")
            fails, length = length, (fits + length) // 2
            continue
        peak = min(row.peak for row in table.rows)
        fits, fails = (length, fails) if table.recommended else (fits, length)
        aim = 2 * length
        if last and peak != last[1]:
            aim = length + (planner.scenario.device_memory - peak) * (length - last[0]) // (peak - last[1])
        last, length = (length, peak), aim if fits <= aim < fails else (fits + fails) // 2
    if not fits:
        raise ZerofitError(f"Not even {_LENGTH_STEP} tokens fit. --seq-len {_LENGTH_STEP} says what they would take.")
    return fits
