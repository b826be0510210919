"""The state of the global random generators: torch's, the device's, Python's and numpy's."""

import random
import zlib
from typing import Any

import numpy as np
import torch


def capture(device: torch.device, rank: int) -> dict[str, Any]:
    return {
        "rank": rank,
        "seed": torch.initial_seed(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
        "python": random.getstate(),
        "numpy": np.random.get_state(),
    }


def seed_all(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def restore(saved: dict[str, Any], device: torch.device, rank: int) -> None:
    """A new rank has rank 0's state. It takes that if the script seeded the two alike, else a stream of its own."""
    if saved["rank"] != rank and saved["seed"] != torch.initial_seed():
        return seed_all(zlib.crc32(saved["torch"].numpy(), rank))
    torch.set_rng_state(saved["torch"])
    random.setstate(saved["python"])
    np.random.set_state(saved["numpy"])
    if device.type == "cuda" and saved["cuda"] is not None:
        torch.cuda.set_rng_state(saved["cuda"], device)
