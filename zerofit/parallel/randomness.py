"""The ranks of a group must drop the same units of what all have in full, and different ones of their own parts.

The generator's seed itself says which of the two applies. There is no other state, so a recomputation that restores
the generator draws the same masks, wherever it starts and stops.
"""

import torch

_BITS = 48
_OWN = 0x5EED  # in a seed's upper bits


def _seed(value: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed(value)


def state(device: torch.device) -> torch.Tensor:
    return torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()


def enter_own(index: int, device: torch.device) -> None:
    if (seed := torch.initial_seed()) >> _BITS != _OWN:
        # The CPU's generator reads only 32 bits of a seed, so a chain of draws alone would soon repeat.
        shared = seed * 0x5DEECE66D + int(torch.randint(1 << _BITS, (), device="cpu"))
        _seed(_OWN << _BITS | (shared + 1 + index) % (1 << _BITS), device)


def leave_own(index: int, device: torch.device) -> None:
    if (seed := torch.initial_seed()) >> _BITS == _OWN:
        _seed((seed - 1 - index) % (1 << _BITS), device)
