"""Every stage runs `loss_fn`, so the noise or the masks that it draws must be the same in all of them."""

import random
import zlib

import numpy as np
import torch


def draw_seed() -> int:
    """For a step. It comes from torch's generator, so a checkpoint has what decides it."""
    return int(torch.randint(2**31, (), device="cpu"))


class Seeds:
    """For one micro-batch. Each block and each call of the model is followed by a new seed, so what is drawn does not
    depend on which blocks a stage has run, and so not on the cuts."""

    def __init__(self, seed: int, micro_batch: int, device: torch.device) -> None:
        self._text, self._device, self._calls = f"{seed} {micro_batch}", device, 0
        self._seed_all()

    def after_block(self, number: int) -> None:
        self._seed(str(number))

    def after_call(self) -> None:
        self._calls += 1
        self._seed_all()

    def _seed_all(self) -> None:
        random.seed(seed := self._seed("call"))
        np.random.seed(seed)

    def _seed(self, place: str) -> int:
        seed = zlib.crc32(f"{self._text} {self._calls} {place}".encode())
        torch.default_generator.manual_seed(seed)  # torch.manual_seed takes far longer
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        return seed
